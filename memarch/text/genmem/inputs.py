"""Opening the stream, models and plug-ins, so that a bad one is refused before any training."""

import ast
import importlib
import runpy
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from memarch.digests import digest, essential_code
from memarch.errors import UsageError, blaming
from memarch.files import user_path
from memarch.text.genmem import prompts, roles
from memarch.text.genmem.encoders import check_reranker, encoder_identity
from memarch.text.genmem.generated import generate_stream
from memarch.text.genmem.reader import read_stream
from memarch.text.genmem.settings import ROLES, PipelineSettings
from memarch.text.genmem.tasks import Stream
from memarch.text.local import LocalModel
from memarch.text.models import LanguageModel, ModelSettings, named_as, open_model

BRIEFS = {"retriever": prompts.RETRIEVER_BRIEF, "evolver": prompts.EVOLVER_BRIEF}


class Inputs:
    """Making it loads no weights and runs no executor. `device` replaces every model's own."""

    def __init__(self, settings: PipelineSettings, out: Path, device: str | None = None) -> None:
        self.settings = settings
        self.stream, self.stream_source = _open_stream(settings)
        if (count := len(self.stream.experiences)) < max(settings.codebook.levels):
            raise UsageError(
                f"{count} experiences are too few for a level of {max(settings.codebook.levels)} "
                "codes; lower codebook.levels"
            )
        policy = LocalModel(ModelSettings(settings.policy.name).on(device or settings.device), None)
        _check_texts(self.stream, policy, settings)
        self.device = str(policy.device)
        # What tells each model from another of the same name.
        self.identities: dict[str, Any] = {"policy": policy.identity}
        if plugin := settings.executor.plugin:
            self.identities["executor"] = function_digest("executor.plugin", plugin)
        self.models: dict[str, LanguageModel] = {}
        for role in ROLES:
            if role not in self.identities and (chosen := getattr(settings, role)):
                with named_as(role):
                    self.models[role] = open_model(chosen.on(device), out / "replies")
                self.identities[role] = self.models[role].identity
        if executor := self.models.get("executor"):
            for task in chain(self.stream.train, self.stream.probes[0], *self.stream.blocks):
                asked = roles.request(prompts.execute(task, ""), settings.loop.answer_tokens)
                executor.check_fits(asked)
        self.identities["encoder"] = encoder_identity(settings.encoder)
        self.identities["reranker"] = settings.reranker and encoder_identity(settings.reranker)
        if settings.reranker:
            check_reranker(settings.reranker)

    def executor(self) -> roles.Executor:
        if plugin := self.settings.executor.plugin:
            return roles.function_executor(load_function("executor.plugin", plugin))
        return roles.model_executor(self.models["executor"], self.settings.loop.answer_tokens)

    def writers(self) -> dict[str, roles.Writer]:
        """For the roles that the policy does not play itself."""
        return {
            role: roles.model_writer(self.models[role], brief, self.settings.loop.text_tokens)
            for role, brief in BRIEFS.items()
            if role in self.models
        }


def _open_stream(settings: PipelineSettings) -> tuple[Stream, str | None]:
    """With a digest of the user's file, which is the same for every seed."""
    source, file = settings.stream, None
    if source.plugin:
        file = function_digest("stream.plugin", source.plugin)
        with blaming("stream.plugin"):
            stream = load_function("stream.plugin", source.plugin)(settings.seed)
        if not isinstance(stream, Stream):
            raise UsageError(f"stream.plugin must return a Stream, not {type(stream).__name__}")
    elif source.file:
        stream = read_stream(source.file, source.blocks)
        file = digest(stream, length=12)
    else:
        stream = generate_stream(source, settings.seed)
    stream.validate()
    return stream, file


def _check_texts(stream: Stream, policy: LocalModel, settings: PipelineSettings) -> None:
    """A policy that is taught texts that it cannot write would only seem to have a bad memory."""
    entries = {experience.id: experience.text for experience in stream.experiences}
    texts = {task.hint or entries[task.topic] for task in stream.train}
    texts |= {str(task.edit) for task in stream.train if task.edit}
    encoded = {text: policy.encode(text, special=False) for text in sorted(texts)}
    for text, ids in sorted(encoded.items(), key=lambda item: -len(item[1])):
        which = f"the policy would have to write {text[:60]!r}, which"
        if policy.tokenizer.unk_token_id in ids:
            raise UsageError(f"{which} has text outside its vocabulary; change policy.name")
        if (tokens := len(ids) + 1) > (limit := settings.loop.text_tokens):
            raise UsageError(f"{which} takes {tokens} tokens; raise loop.text_tokens from {limit}")
    longest = max(map(len, entries.values()))
    if longest > settings.loop.entry_characters:
        raise UsageError(f"an experience has {longest:,} characters; raise loop.entry_characters")


def load_function(setting: str, name: str) -> Callable[..., Any]:
    where, function, path = _located(setting, name)
    with blaming(f"{setting}: loading {where}"):
        names = runpy.run_path(str(path)) if path else vars(importlib.import_module(where))
    if not callable(names.get(function)):
        raise UsageError(f"{setting}: {where} has no function {function!r}")
    return names[function]


def function_digest(setting: str, name: str) -> str:
    """Of its file and of what that imports from its own folder. The file is read, and not run."""
    where, function, path = _located(setting, name)
    folder, code = path.parent if path else Path.cwd(), dict[Path, str]()
    with blaming(f"{setting}: loading {where}"):
        if not path and not (spec := find_spec(where)):
            raise ModuleNotFoundError(f"No module named {where!r}")
        pending = [path or Path(str(spec and spec.origin))]
        while pending:
            if (file := pending.pop()) not in code and file.suffix == ".py" and file.is_file():
                code[file] = essential_code(file.read_bytes())
                pending += _imported(file, folder)
    return digest(function, sorted(code.values()), length=12)


def _imported(file: Path, folder: Path) -> Iterator[Path]:
    """Where each import would be, if it is the user's own."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                place = file.parents[level - 1] if level else folder
                parts = (f"{package}.{alias.name}" if package else alias.name).split(".")
                for part in parts if parts[0] != "memarch" else ():
                    place /= part
                    yield from (place.with_suffix(".py"), place / "__init__.py")


def _located(setting: str, name: str) -> tuple[str, str, Path | None]:
    where, _, function = name.rpartition(":")
    if not (where and function.isidentifier()):
        raise UsageError(f"{setting} must be FILE.py:FUNCTION or MODULE:FUNCTION, got {name!r}")
    path = user_path(where).resolve() if where.endswith(".py") else None
    if path and not path.is_file():
        raise UsageError(f"{setting}: the file {where} does not exist")
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    return where, function, path
