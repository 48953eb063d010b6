"""One interface to a language model, whether it runs here or behind an endpoint."""

import contextlib
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from memarch.digests import digest
from memarch.errors import UsageError, require_at_least, require_between, unknown
from memarch.files import reusable, user_path, write_atomically

__all__ = ["ModelSettings", "Request", "open_model"]

Messages = Sequence[Mapping[str, str]]
"""Chat messages, each with a role and a content."""
Finish = Literal["stop", "length", "filtered"]
DTYPES = ("float32", "bfloat16", "float16")
TRANSPORT = ("api_key_env", "concurrency", "retries", "timeout", "device", "batch")
"""The settings of a model that say how it is reached, and not what it replies."""
MODEL_CODE = [Path(__file__).with_name(f"{n}.py") for n in ("models", "local", "endpoint", "rows")]


class PromptTooLong(UsageError):
    """A prompt and its reply do not fit the model's context. Nothing is ever cut."""


class TransportError(OSError):
    """An endpoint gave no reply, even after the retries. It is never scored."""


@dataclass(frozen=True)
class Request:
    messages: Messages
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    """Seeds the sampling, and tells repeats apart in the cache."""

    def __post_init__(self) -> None:
        require_at_least(1, max_tokens=self.max_tokens)
        require_at_least(0, temperature=self.temperature, seed=self.seed)


@dataclass(frozen=True)
class Reply:
    text: str
    """What follows the reasoning."""
    reasoning: str
    finish: Finish
    prompt_tokens: int
    completion_tokens: int
    cached: bool = False
    """It came from the cache of replies, and cost nothing this time."""


@dataclass
class ModelSettings:
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face name or a folder; with an endpoint, the name that the server knows."""
    endpoint: str | None = None
    """The base URL of an OpenAI-compatible server. Without it the model runs here."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the endpoint's key."""
    context: int | None = None
    """Tokens of prompt and reply. By default, the model's own limit."""
    tokenizer: str | None = None
    """A Hugging Face name or folder that counts an endpoint's tokens."""
    concurrency: int = 8
    """Requests to an endpoint in flight at once."""
    send_temperature: bool = True
    """Give false for an endpoint that rejects it. The server then samples in its own way."""
    send_seed: bool = True
    """Give false for an endpoint that rejects it."""
    retries: int = 5
    """Further attempts after status 408, 409, 429 or 5xx, a lost connection or no completion.
    Pauses double, or follow Retry-After, up to 60 seconds."""
    timeout: float = 600.0
    """Seconds to wait for each attempt."""
    device: str = "auto"
    dtype: str = "float32"
    batch: int = 8
    """Replies that a local model writes at once, each from its own seed. Recurrent, sliding-window
    and longrope models write one."""
    chat: bool = True
    """Use the model's chat template, if it has one."""

    def validate(self) -> None:
        if not self.name.strip():
            raise UsageError("model.name is empty; give a Hugging Face name or a folder")
        require_at_least(1, **{"model.concurrency": self.concurrency, "model.batch": self.batch})
        require_at_least(0, **{"model.retries": self.retries})
        require_between(0.001, 10**6, **{"model.timeout": self.timeout})
        if self.context is not None:
            require_at_least(1, **{"model.context": self.context})
        if self.dtype not in DTYPES:
            raise unknown("model.dtype", self.dtype, DTYPES)
        if self.endpoint is not None:
            _check_url(self.endpoint)
        elif self.api_key_env is not None or self.tokenizer is not None or self.left_out:
            raise UsageError("model.api_key_env, .tokenizer and .send_* need model.endpoint")

    @property
    def left_out(self) -> list[str]:
        return [name for name in ("temperature", "seed") if not getattr(self, f"send_{name}")]

    def on(self, device: str | None) -> "ModelSettings":
        """A model has the same identity and tokens on any device, so planning needs no GPU."""
        return replace(self, device=device or self.device)

    def identity(self) -> dict[str, Any]:
        """The settings that can change a reply. They are safe to write into a record."""
        if self.endpoint is not None:
            left_out = {"left_out": self.left_out} if self.left_out else {}
            return {"name": self.name, "endpoint": self.endpoint.rstrip("/"), **left_out}
        return {"name": self.name, "dtype": self.dtype, "chat": self.chat, **_files(self.name)}


class LanguageModel(ABC):
    name: str
    context: int | None
    """Tokens of prompt and reply; None if there is no limit, or only the server knows it."""

    def __init__(self, settings: ModelSettings, cache: Path | None) -> None:
        self.settings, self.name, self.context = settings, settings.name, settings.context
        self.identity, self.cache = settings.identity(), cache

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        """Each reply is cached as it arrives. Nothing is sent unless every request fits."""
        keys = [self._key(request) for request in requests]
        replies = {key: reply for key in set(keys) if (reply := self._recall(key))}
        missing = {k: r for k, r in zip(keys, requests, strict=True) if k not in replies}
        for request in missing.values():
            self.check_fits(request)
        if missing:
            replies.update(zip(missing, self._complete([*missing.values()]), strict=True))
        return [replies[key] for key in keys]

    @abstractmethod
    def count_tokens(self, text: str) -> int:
        """Without special tokens. An endpoint without `tokenizer` can only estimate it."""

    @abstractmethod
    def check_fits(self, request: Request) -> None:
        """Raises PromptTooLong."""

    @abstractmethod
    def _complete(self, requests: Sequence[Request]) -> list[Reply]:
        """In the requests' order. Each is passed through `_keep` as it arrives."""

    def _refuse_beyond_context(self, prompt_tokens: int, max_tokens: int, hint: str = "") -> None:
        if self.context is not None and prompt_tokens + max_tokens > self.context:
            raise PromptTooLong(
                f"a prompt of {prompt_tokens:,} tokens and a reply of up to {max_tokens:,} do not "
                f"fit the {self.context:,}-token context of {self.name}; prompts are never cut"
                + hint
            )

    def _key(self, request: Request) -> str:
        messages = [dict(message) for message in request.messages]
        asked = [self.identity, messages, request.max_tokens, float(request.temperature)]
        return digest(*asked, request.seed, length=32)

    def _recall(self, key: str) -> Reply | None:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):  # it is asked again
            if self.cache and reusable(path := self.cache / f"{key}.json"):
                return replace(Reply(**json.loads(path.read_bytes())), cached=True)
        return None

    def _keep(self, request: Request, reply: Reply) -> Reply:
        if self.cache is not None:
            write_atomically(self.cache / f"{self._key(request)}.json", json.dumps(asdict(reply)))
        return reply


def open_model(settings: ModelSettings, cache: Path | None = None) -> LanguageModel:
    """`cache` is a folder of replies, which any number of models and processes can share."""
    settings.validate()
    if settings.endpoint is not None:
        require_extra("httpx")
        from memarch.text.endpoint import EndpointModel

        return EndpointModel(settings, cache)
    require_extra("transformers")
    from memarch.text.local import LocalModel

    return LocalModel(settings, cache)


def require_extra(*modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise UsageError(f"this needs {module}; in memarch's clone, run pip install '.[text]'")


@contextlib.contextmanager
def named_as(role: str) -> Iterator[None]:
    """For a model whose settings are under another key than `model`, such as `judge`."""
    try:
        yield
    except UsageError as error:
        keys = "|".join(vars(ModelSettings()))
        raise UsageError(re.sub(rf"\bmodel(?=\.({keys})\b)", role, str(error))) from error


def split_reasoning(output: str, opened: bool = False) -> tuple[str, str]:
    """The reasoning and the text. `opened`: the prompt itself ended inside a <think>."""
    reasoning, closed, text = output.partition("</think>")
    if not (closed or opened or output.lstrip().startswith("<think>")):
        return "", output
    return reasoning.strip().removeprefix("<think>").strip(), text.lstrip()


def _check_url(url: str) -> None:
    """The URL goes into records, so it may hold no secret, and no message repeats it."""
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not whole:
        raise UsageError("model.endpoint must be a URL such as http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(
            "model.endpoint may hold no user, password or query; put the key in an environment "
            "variable, and its name in model.api_key_env"
        )


def _files(name: str) -> dict[str, str]:
    """A folder that is saved over holds another model under the same name."""
    folder = user_path(name)
    if not folder.is_dir():
        return {}
    kinds = (".json", ".jinja", ".safetensors", ".bin", ".model")
    paths = sorted(path for path in folder.iterdir() if path.suffix in kinds)
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    # Not `digest`: this is in the key of every cached reply, so its spelling must not change.
    return {"files": hashlib.sha256(repr(stamps).encode()).hexdigest()[:12]}
