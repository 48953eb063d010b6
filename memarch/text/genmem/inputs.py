"""Opening the stream and the models, so that a bad one is refused before any training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from memarch.errors import UsageError, first_line
from memarch.text.genmem import prompts
from memarch.text.genmem.encoders import Embedder, Reranker, open_embedder, open_reranker
from memarch.text.genmem.generated import generate_stream
from memarch.text.genmem.plugins import load_function
from memarch.text.genmem.reader import read_stream
from memarch.text.genmem.roles import (
    Executor,
    Writer,
    function_executor,
    model_executor,
    model_writer,
)
from memarch.text.genmem.settings import Settings
from memarch.text.genmem.stages import digest
from memarch.text.genmem.tasks import Stream
from memarch.text.local import LocalModel
from memarch.text.models import ModelSettings, Request, open_model


@dataclass(frozen=True)
class Inputs:
    stream: Stream
    device: str
    embed: Embedder
    rerank: Reranker
    executor: Executor
    writers: dict[str, Writer]
    """For the roles that the policy does not play itself."""
    identities: dict[str, Any]
    """What tells each of these from another of the same name."""


def open_inputs(settings: Settings) -> Inputs:
    stream, source = _open_stream(settings)
    loop, replies = settings.loop, settings.out / "replies"
    if (count := len(stream.experiences)) < max(settings.codebook.levels):
        raise UsageError(
            f"{count} experiences are too few for a level of {max(settings.codebook.levels)} "
            "codes; lower codebook.levels"
        )
    policy = LocalModel(ModelSettings(name=settings.policy.name, device=settings.device), None)
    _check_texts(stream, policy, settings)
    identities: dict[str, Any] = {"stream": digest(stream), "stream_source": source}
    identities["policy"] = policy.identity
    if settings.executor.plugin:
        function, identities["executor"] = load_function(
            "executor.plugin", settings.executor.plugin
        )
        executor = function_executor(function)
    else:
        model = open_model(settings.executor, replies)
        for tasks in (stream.train, stream.probes[0], *stream.blocks):
            for task in tasks:
                message = {"role": "user", "content": prompts.execute(task, "")}
                model.check_fits(Request([message], loop.answer_tokens))
        executor, identities["executor"] = model_executor(model, loop.answer_tokens), model.identity
    writers = {}
    for role, brief in (("retriever", prompts.RETRIEVER_BRIEF), ("evolver", prompts.EVOLVER_BRIEF)):
        if chosen := getattr(settings, role):
            model = open_model(chosen, replies)
            writers[role] = model_writer(model, brief, loop.text_tokens)
            identities[role] = model.identity
    for name in ("encoder", "reranker"):
        chosen = getattr(settings, name)
        identities[name] = chosen and ModelSettings(name=chosen).identity()
    device = str(policy.device)
    rerank = open_reranker(settings.reranker, device) if settings.reranker else _all_tied
    embed = open_embedder(settings.encoder, device)
    return Inputs(stream, device, embed, rerank, executor, writers, identities)


def _open_stream(settings: Settings) -> tuple[Stream, str | None]:
    """With a digest of the user's file, which is the same for every seed."""
    source, file = settings.stream, None
    if source.plugin:
        function, file = load_function("stream.plugin", source.plugin)
        try:
            stream = function(settings.seed)
        except Exception as error:  # a plug-in raises what it likes
            raise UsageError(f"stream.plugin failed: {first_line(error)}") from error
        if not isinstance(stream, Stream):
            raise UsageError(f"stream.plugin must return a Stream, not {type(stream).__name__}")
    elif source.file:
        stream = read_stream(source.file, source.blocks)
        file = digest(stream)
    else:
        stream = generate_stream(source, settings.seed)
    stream.validate()
    return stream, file


def _all_tied(pairs: Sequence[tuple[str, str]]) -> list[float]:
    """Sorting is stable, so the candidates stay in the order in which they were found."""
    return [0.0] * len(pairs)


def _check_texts(stream: Stream, policy: LocalModel, settings: Settings) -> None:
    """A policy that is taught texts that it cannot write would only seem to have a bad memory."""
    entries = {experience.id: experience.text for experience in stream.experiences}
    texts = {task.hint or entries[task.topic] for task in stream.train}
    texts |= {prompts.spell_edit(task.edit) for task in stream.train if task.edit}
    encoded = {text: policy.encode(text, special=False) for text in sorted(texts)}
    for text, ids in encoded.items():
        if policy.tokenizer.unk_token_id in ids:
            raise UsageError(
                f"the policy would have to write {text[:60]!r}, which has characters outside its "
                "vocabulary; choose another policy.name"
            )
    tokens, text = max((len(ids) + 1, text) for text, ids in encoded.items())
    if tokens > settings.loop.text_tokens:
        raise UsageError(
            f"the policy would have to write {text[:60]!r}, which takes {tokens} tokens; "
            f"raise loop.text_tokens from {settings.loop.text_tokens}"
        )
    longest = max(map(len, entries.values()))
    if longest > settings.loop.entry_characters:
        raise UsageError(f"an experience has {longest:,} characters; raise loop.entry_characters")
