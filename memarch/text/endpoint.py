"""A model behind an OpenAI-compatible endpoint."""

import json
import logging
import math
import os
import random
import re
import threading
import time
from collections.abc import Mapping, Sequence
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import httpx

from memarch.errors import UsageError
from memarch.text.models import (
    Finish,
    LanguageModel,
    ModelSettings,
    PromptTooLong,
    Reply,
    Request,
    TransportError,
    require_extra,
    split_reasoning,
)

CHARACTERS_PER_TOKEN = 4
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0
RETRIED = (408, 409, 429)
"""And every status from 500 up."""
FINISHES: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "filtered",
    "sensitive": "filtered",
}
UNFINISHED = ("error", "abort", "insufficient_system_resource", "network_error")
"""Finish reasons with which a server reports its own failure under status 200."""
TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum (model|context) length|(prompt|input) is too long",
    re.IGNORECASE,
)
MODERATED = re.compile(
    r"content_(filter|policy_violation)|flagged|requires moderation|data_inspection_failed"
)

log = logging.getLogger(__name__)


class _TryAgain(Exception):
    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class _Silent(_TryAgain):
    """A whole completion with no text and no tokens: a fault, unless every attempt gives it."""


class EndpointModel(LanguageModel):
    def __init__(self, settings: ModelSettings, cache: Path | None) -> None:
        super().__init__(settings, cache)
        self.url = self.identity["endpoint"]
        self._secret = _read_key(settings.api_key_env)
        self._limit_name = "max_tokens"
        self._first_estimate = threading.Lock()
        self._tokenizer = None
        if settings.tokenizer:
            require_extra("transformers")
            from transformers import AutoTokenizer

            from memarch.text.local import load

            self._tokenizer = load(AutoTokenizer.from_pretrained, settings.tokenizer)

    def count_tokens(self, text: str) -> int:
        if self._tokenizer is None:
            return math.ceil(len(text) / CHARACTERS_PER_TOKEN)
        return len(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def check_fits(self, request: Request) -> None:
        if self.context is not None:
            hint = "" if self._tokenizer else " (an estimate; model.tokenizer gives the count)"
            self._refuse_beyond_context(self._prompt_tokens(request), request.max_tokens, hint)

    def _prompt_tokens(self, request: Request) -> int:
        if self._tokenizer is None or not self._tokenizer.chat_template:
            return sum(self.count_tokens(message["content"]) for message in request.messages)
        from memarch.text.local import chat_text

        return self.count_tokens(chat_text(self._tokenizer, request.messages))

    @cached_property
    def _client(self) -> Any:
        # Not OpenAI's own client, which sends any server the headers in OPENAI_* variables.
        return httpx.Client(
            base_url=self.url,
            headers={
                "authorization": f"Bearer {self._secret or 'none'}",
                "content-type": "application/json",
            },
            timeout=self.settings.timeout,
            limits=httpx.Limits(max_connections=None),
            follow_redirects=True,
        )

    def _complete(self, requests: Sequence[Request]) -> list[Reply]:
        stop = threading.Event()
        # Unlike an executor's, these threads do not outlive a second Ctrl-C.
        pool = ThreadPool(min(self.settings.concurrency, len(requests)))
        try:
            return [*filter(None, pool.map(partial(self._ask, stop), requests, chunksize=1))]
        except KeyboardInterrupt:
            log.warning("waiting for the replies on their way; Ctrl-C again drops them")
            raise
        finally:
            stop.set()
            pool.close()
            pool.join()  # what is in flight is paid for, so it is kept

    def _ask(self, stop: threading.Event, request: Request) -> Reply | None:
        """None if another request has ended the batch."""
        attempts, pause, cause, silent = self.settings.retries + 1, 0.0, "", 0
        for attempt in range(attempts):
            if stop.wait(min(pause, LONGEST_PAUSE)):
                return None
            try:
                return self._keep(request, self._attempt(request))
            except _TryAgain as failure:
                backoff = FIRST_PAUSE * 2 ** min(attempt, 10) * random.uniform(0.75, 1)
                cause, pause = str(failure), max(failure.pause, backoff)
                silent += isinstance(failure, _Silent)
            except Exception:
                stop.set()
                raise
        if silent == attempts:
            log.warning("%s gave only empty replies to a request; it is not cached", self.url)
            return Reply("", "", "stop", self._prompt_tokens(request), 0)
        stop.set()
        raise TransportError(
            f"{self.url} gave no reply in {attempts} attempt{'s' * (attempts > 1)}: {cause}"
        )

    def _attempt(self, request: Request) -> Reply:
        body = {
            "model": self.name,
            "messages": [dict(message) for message in request.messages],
            "temperature": request.temperature,
            "seed": request.seed % 2**31,
            self._limit_name: request.max_tokens,
        }
        body = {name: value for name, value in body.items() if name not in self.settings.left_out}
        try:
            response = self._client.post("chat/completions", content=json.dumps(body))
        except httpx.TimeoutException:
            raise _TryAgain(f"no answer within model.timeout={self.settings.timeout:g} s") from None
        except httpx.RequestError as error:
            raise _TryAgain(f"the connection failed: {self._shown(error)}") from None
        if (status := _status(response)) < 300:
            return self._reply(request, response)
        if status < 429 and "max_tokens" in body and "max_completion_tokens" in response.text:
            self._limit_name = "max_completion_tokens"  # as reasoning models call it
            return self._attempt(request)
        return self._refusal(status, response)

    def _refusal(self, status: int, response: Any) -> Reply:
        body = response.text
        said = f"status {status}: {self._shown(body)}"
        if status in (400, 403) and MODERATED.search(body):
            return Reply("", "", "filtered", 0, 0)
        if status == 413 or (status != 429 and TOO_LONG.search(body)):
            raise PromptTooLong(f"a prompt does not fit {self.name}; prompts are never cut: {said}")
        if status in RETRIED or status >= 500:
            raise _TryAgain(said, _retry_after(response.headers))
        if status in (401, 403):
            # Without the server's words, which often quote a part of the key.
            fix = "check the key in" if self._secret else "name its key's variable in"
            raise UsageError(f"{self.url} refuses access ({status}); {fix} model.api_key_env")
        hint = "; check model.name, and whether the URL should end in /v1" * (status == 404)
        # Left out unasked, these would have a sampled result recorded as a greedy one.
        for name in sorted({"temperature", "seed"}.intersection(re.findall("[a-z]+", body))):
            hint += f"; if it takes no {name}, give model.send_{name}=false"
        raise UsageError(f"{self.url} refuses a request: {said}{hint}")

    def _reply(self, request: Request, response: Any) -> Reply:
        try:
            body = response.json()
            choice = body["choices"][0]
            message, reason = choice["message"], choice.get("finish_reason")
            content = self._redacted(_text(message.get("content")))
            field = _text(message.get("reasoning_content") or message.get("reasoning"))
            finish = "filtered" if message.get("refusal") else FINISHES.get(reason, "stop")
            usage = body.get("usage") or {}
            counts = [int(usage.get(f"{part}_tokens") or 0) for part in ("prompt", "completion")]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _TryAgain(f"not a chat completion: {self._shown(response.text)}") from None
        if reason in UNFINISHED:
            raise _TryAgain(f"the finish reason {reason!r}")
        if finish == "stop" and not (content or field or (reason and counts[1])):
            raise (_Silent if reason else _TryAgain)("an empty reply")
        reasoning, text = split_reasoning(content)
        if field:  # a server may leave the blank line after </think>, which MRCR would score zero
            reasoning, text = self._redacted(field), content.lstrip()
        if counts[0]:
            self._refuse_cut(request, counts[0])
        else:
            counts = [self._prompt_tokens(request), self.count_tokens(field + content)]
            if self._first_estimate.acquire(blocking=False):
                how = "counted by model.tokenizer" if self._tokenizer else "estimated from length"
                log.warning("%s reports no token usage, so tokens are %s", self.url, how)
        return Reply(text, reasoning, finish, counts[0], counts[1])

    def _refuse_cut(self, request: Request, read: int) -> None:
        """Some servers drop what does not fit. Their own count of the prompt gives them away."""
        texts = [message["content"] for message in request.messages]
        if self._tokenizer is None:
            least = sum(len(text.split()) for text in texts) // 2
        else:
            least = sum(map(self.count_tokens, texts)) * 9 // 10
        if read < least:
            raise PromptTooLong(
                f"{self.url} read {read:,} tokens of a prompt that has at least {least:,}, so it "
                "cut the prompt; give the server a longer context"
            )
        self._refuse_beyond_context(read, request.max_tokens)

    def _redacted(self, text: str) -> str:
        # A short stand-in such as EMPTY is no secret, and may be a word of a reply.
        return text.replace(self._secret, "[key]") if len(self._secret) >= 8 else text

    def _shown(self, said: object) -> str:
        text = str(said).replace("\\/", "/")
        text = text.replace(self._secret, "[key]") if self._secret else text
        line = "".join(c for c in " ".join(text.split())[:300] if c.isprintable())
        return line or "(nothing)"


def _read_key(variable: str | None) -> str:
    """No message repeats `variable`, which may be the key itself, given by mistake."""
    if variable is None:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise UsageError(
            "model.api_key_env names no environment variable that is set; it takes the "
            "variable's name, not the key"
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise UsageError("the key in model.api_key_env holds a space, a line break or an accent")
    return key


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    if not isinstance(content, str | None):
        raise TypeError(content)
    return content or ""


def _status(response: Any) -> int:
    """A gateway that has already sent 200 puts the error, and its status, in the body."""
    try:
        body = response.json()
        error = body.get("error") or body["choices"][0]["error"]
    except (ValueError, LookupError, TypeError, AttributeError):
        error = None
    if not (error and response.is_success):
        return response.status_code
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return 400 if re.search(f"invalid_|{MODERATED.pattern}", str(error)) else 500


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * seconds
    date = parsedate_tz(headers.get("retry-after"))
    return mktime_tz(date) - time.time() if date and date[0] < 10_000 else 0.0
