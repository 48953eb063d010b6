"""A Hugging Face model that runs in this process."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.utils import cached_file, extract_commit_hash

import memarch.hf  # noqa: F401 (lets the Auto classes open its models)
from memarch.errors import UsageError, first_line
from memarch.files import user_path
from memarch.text.models import (
    LanguageModel,
    Messages,
    ModelSettings,
    Reply,
    Request,
    split_reasoning,
)

Entries = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, [batch, heads, tokens, width]."""
NO_LIMIT = 10**9
"""A tokenizer without a limit states a huge one."""


def load(opener: Callable[..., Any], name: str, role: str = "model", **options: Any) -> Any:
    """A config, tokenizer or model, from the hub or a folder. A model's own code is never run."""
    folder = user_path(name)
    if not folder.is_dir() and (folder.is_absolute() or name.startswith(".")):
        raise UsageError(f"cannot load the {role} {name}: there is no such folder")
    transformers.logging.disable_progress_bar()
    try:
        source = str(folder) if folder.is_dir() else name
        return opener(source, trust_remote_code=False, **options)
    except Exception as error:  # each file format and hub failure has its own type
        raise UsageError(f"cannot load the {role} {name}: {first_line(error)}") from error


def chat_text(tokenizer: Any, messages: Messages) -> str:
    try:
        return tokenizer.apply_chat_template(
            list(map(dict, messages)), tokenize=False, add_generation_prompt=True
        )
    except Exception as error:  # a template is a program, and raises what it likes
        name, cause = tokenizer.name_or_path, first_line(error)
        raise UsageError(f"{name}'s chat template refuses a prompt: {cause}") from error


class LocalModel(LanguageModel):
    """The weights are loaded on first use, so counting tokens and cached replies need none."""

    def __init__(self, settings: ModelSettings, cache: Path | None) -> None:
        super().__init__(settings, cache)
        self.config = load(transformers.AutoConfig.from_pretrained, self.name)
        self.tokenizer = load(transformers.AutoTokenizer.from_pretrained, self.name)
        self.identity["revision"] = revision(self.name)
        self.rope_switch = _rope_switch(self.config.get_text_config())
        if self.rope_switch:  # replies cached without it may depend on their batch
            self.identity["rope_switch"] = self.rope_switch
        self.chat = settings.chat and bool(self.tokenizer.chat_template)
        self.context = self._context()
        self.device = _device(settings.device)
        self._network: Any = None
        self._last: tuple[list[int], Entries] = ([], [])

    @property
    def network(self) -> Any:
        if self._network is None:
            self._network = self._load_network()
        return self._network

    def count_tokens(self, text: str) -> int:
        return len(self.encode(text, special=False))

    def check_fits(self, request: Request) -> None:
        # An encoder's context holds the prompt alone.
        reply = 0 if self.config.is_encoder_decoder else request.max_tokens
        tokens = len(self.prompt(request.messages))
        self._refuse_beyond_context(tokens, reply)
        # After a shorter prompt, transformers writes to the wrong slot of Mamba's convolution.
        if tokens < (least := getattr(self.config, "conv_kernel", 0) - 1):
            raise UsageError(f"{self.name} needs a prompt of at least {least} tokens")

    def render(self, messages: Messages) -> str:
        if not self.chat:
            return "\n\n".join(message["content"] for message in messages)
        return chat_text(self.tokenizer, messages)

    def encode(self, text: str, special: bool) -> list[int]:
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def prompt(self, messages: Messages) -> list[int]:
        tokens = self.encode(self.render(messages), special=not self.chat)
        if not tokens:
            raise UsageError("a prompt is empty")
        return tokens

    @property
    def stop_tokens(self) -> list[int]:
        stops = self.network.generation_config.eos_token_id
        stops = [*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id]
        return sorted({token for token in stops if token is not None})

    def reply(self, prompt: list[int], written: list[int], max_tokens: int) -> Reply:
        stops, written = self.stop_tokens, written[:max_tokens]
        end = next((index for index, token in enumerate(written) if token in stops), None)
        opened = self.tokenizer.decode(prompt[-8:]).rstrip().endswith("<think>")
        hidden = {
            token
            for token in self.tokenizer.all_special_ids
            if self.tokenizer.convert_ids_to_tokens(token) not in ("<think>", "</think>")
        }
        output = self.tokenizer.decode([token for token in written[:end] if token not in hidden])
        reasoning, text = split_reasoning(output, opened)
        if end is None:
            return Reply(text, reasoning, "length", len(prompt), len(written))
        return Reply(text, reasoning, "stop", len(prompt), end + 1)

    def _complete(self, requests: Sequence[Request]) -> Generator[tuple[int, Reply], None, None]:
        prompts = [self.prompt(request.messages) for request in requests]
        # Sorted, prompts that start alike are neighbours, and their start is computed once.
        order = sorted(range(len(prompts)), key=lambda i: (requests[i].max_tokens, prompts[i]))
        size = self.settings.batch if self.config.is_encoder_decoder or self._shares else 1
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            asked = [requests[i] for i in batch]
            outputs = self._write([prompts[i] for i in batch], asked, Sampler(asked))
            for index, written in zip(batch, outputs, strict=True):
                reply = self.reply(prompts[index], written, requests[index].max_tokens)
                yield index, self._keep(requests[index], reply)

    @property
    def recurrent(self) -> bool:
        """Whether some layer keeps a state that is not keys and values."""
        # Older versions of transformers mark the class; newer ones, the cache's layers.
        return (
            getattr(self.architecture, "_is_stateful", False)
            or not self.architecture._supports_default_dynamic_cache()
            or any(hasattr(layer, "recurrent_states") for layer in self._cache_layers())
        )

    @property
    def plain_kv(self) -> bool:
        """Whether every layer keeps every token's key and value, and nothing else."""
        if self.config.is_encoder_decoder or self.recurrent:
            return False
        return all(type(layer) is DynamicLayer for layer in self._cache_layers())

    @property
    def _shares(self) -> bool:
        """A recurrent state would take in a batch's padding, and longrope its longest length."""
        return self.plain_kv and not self.rope_switch

    def _cache_layers(self) -> list[Any]:
        return DynamicCache(config=self.config).layers

    @torch.inference_mode()
    def _write(
        self, prompts: list[list[int]], requests: list[Request], sampler: "Sampler"
    ) -> list[list[int]]:
        width, stops = max(map(len, prompts)), self.stop_tokens
        if 0 < (room := self.rope_switch + 1 - width) < requests[0].max_tokens:
            # Past the switch every cached key is stale, so the text so far is read again.
            (head,) = self._write(prompts, [replace(requests[0], max_tokens=room)], sampler)
            if head[-1] in stops:
                return [head]
            rest = replace(requests[0], max_tokens=requests[0].max_tokens - room)
            return [head + self._write([prompts[0] + head], [rest], sampler)[0]]
        filler = stops[0] if stops else 0
        encoder = self.config.is_encoder_decoder
        gaps = [(0, width - len(p)) if encoder else (width - len(p), 0) for p in prompts]
        rows = [
            (torch.tensor(p, device=self.device), g) for p, g in zip(prompts, gaps, strict=True)
        ]
        tokens = torch.stack([pad(row, gap, value=filler) for row, gap in rows])
        mask = torch.stack([pad(torch.ones_like(row), gap) for row, gap in rows])
        start = 1 if encoder else width
        limits = torch.tensor([start + r.max_tokens for r in requests], device=self.device)
        options = {"eos_token_id": stops or None, "pad_token_id": filler}
        generate = partial(self.network.generate, logits_processor=[sampler], **options)
        if self._shares and min(map(len, prompts)) > 1:
            cache = self._prefill(prompts, width)
            return _write_shrinking(generate, tokens, mask, cache, sampler, limits, stops)
        output = generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=max(request.max_tokens for request in requests),
            stopping_criteria=[lambda tokens, _scores, **_: tokens.shape[1] >= limits],
        )
        return output[:, start:].tolist()

    def _prefill(self, prompts: list[list[int]], width: int) -> DynamicCache:
        """Each prompt but for its last token, read alone so that no padding is computed."""
        entries = [self._read(prompt[:-1]) for prompt in prompts]
        cache = DynamicCache()
        for layer, pairs in enumerate(zip(*entries, strict=True)):
            keys, values = (
                torch.cat([pad(part, (0, 0, width - 1 - part.shape[2], 0)) for part in parts])
                for parts in zip(*pairs, strict=True)
            )
            cache.update(keys, values, layer)
        return cache

    def _read(self, tokens: list[int]) -> Entries:
        last, entries = self._last
        shared = sum(takewhile(bool, map(int.__eq__, last, tokens)))
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(entries if shared else []):
            cache.update(keys[:, :, :shared], values[:, :, :shared], layer)
        if rest := tokens[shared:]:
            fresh = torch.tensor([rest], device=self.device)
            self.network.base_model(input_ids=fresh, past_key_values=cache, use_cache=True)
        self._last = tokens, [(layer.keys, layer.values) for layer in cache.layers]
        return self._last[1]

    @property
    def architecture(self) -> Any:
        seq2seq = self.config.is_encoder_decoder
        mapping = (
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            if seq2seq
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        if type(self.config) not in mapping:
            raise UsageError(f"{self.name} is a {self.config.model_type}, which writes no text")
        return mapping[type(self.config)]

    @torch.inference_mode(False)  # a layer that learns as it reads differentiates its weights
    def _load_network(self) -> Any:
        seq2seq = self.config.is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
        dtype = getattr(torch, self.settings.dtype)
        network, found = load(
            kind.from_pretrained, self.name, dtype=dtype, output_loading_info=True
        )
        if missing := sorted(found["missing_keys"]):
            raise UsageError(f"{self.name} lacks weights of a language model, such as {missing[0]}")
        # A model's own defaults (beams, penalties, top-k) would change what a temperature means.
        own = network.generation_config
        names = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
        network.generation_config = transformers.GenerationConfig(
            **{name: getattr(own, name, None) for name in names}, use_cache=True
        )
        return network.to(self.device).eval().requires_grad_(False)

    def _context(self) -> int | None:
        config, asked = self.config.get_text_config(), self.settings.context
        limit = getattr(config, "max_position_embeddings", None)
        if limit and asked and asked > limit:
            raise UsageError(f"model.context={asked} exceeds the {limit:,} tokens of {self.name}")
        stated = self.tokenizer.model_max_length
        return asked or limit or (stated if stated < NO_LIMIT else None)


class Sampler:
    """Gumbel noise that turns a greedy choice into a sample, from each request's own generator.

    A reply then does not depend on which other requests share its batch.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self.temperatures = [request.temperature for request in requests]
        self.generators = [torch.Generator().manual_seed(r.seed % 2**63) for r in requests]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.isnan().any() or scores.isposinf().any():  # greedy choice would hide it
            raise UsageError("the model gives logits that are not finite; try dtype=float32")
        scores = scores.float().clone()
        for row, temperature in enumerate(self.temperatures):
            if temperature > 0:
                uniform = torch.rand(scores.shape[1], generator=self.generators[row])
                scores[row] -= temperature * (-uniform.log()).log().to(scores.device)
        return scores

    def keep(self, rows: list[int]) -> None:
        self.temperatures = [self.temperatures[row] for row in rows]
        self.generators = [self.generators[row] for row in rows]


def _write_shrinking(
    generate: Callable[..., Tensor],
    tokens: Tensor,
    mask: Tensor,
    cache: DynamicCache,
    sampler: Sampler,
    limits: Tensor,
    stops: list[int],
) -> list[list[int]]:
    """A reply that has ended leaves the batch, so that one long reply does not hold up the rest."""
    start, rows = tokens.shape[1], torch.arange(len(tokens), device=tokens.device)
    written: dict[int, list[int]] = {}

    def ended(tokens: Tensor) -> Tensor:
        return torch.isin(tokens[:, -1], rows.new_tensor(stops)) | (tokens.shape[1] >= limits[rows])

    while len(rows):
        tokens = generate(
            input_ids=tokens,
            attention_mask=pad(mask[rows], (0, tokens.shape[1] - start), value=1),
            past_key_values=cache,
            max_new_tokens=int(limits.max()) - tokens.shape[1],
            stopping_criteria=[
                lambda tokens, _scores, **_: ended(tokens).any().expand(len(tokens))
            ],
        )
        written.update(zip(rows.tolist(), tokens[:, start:].tolist(), strict=True))
        going = (~ended(tokens)).nonzero()[:, 0]
        rows, tokens = rows[going], tokens[going]
        cache.batch_select_indices(going)
        sampler.keep(going.tolist())
    return list(written.values())


def revision(name: str) -> str | None:
    """The commit that a hub model is read from. A folder of one's own has none."""
    return extract_commit_hash(load(cached_file, name, filename=transformers.CONFIG_NAME), None)


def _rope_switch(config: Any) -> int:
    """The length past which longrope gives all positions other frequencies; 0 for other models."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"cannot use model.device={name}: {first_line(error)}") from error
