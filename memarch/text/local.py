"""A Hugging Face model that runs in this process."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.utils import cached_file, extract_commit_hash

import memarch.hf  # noqa: F401 (lets the Auto classes open its models)
from memarch.errors import UsageError, blaming, first_line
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
    with blaming(f"the chat template of {tokenizer.name_or_path}"):
        turns = list(map(dict, messages))
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)


def check_finite(logits: Tensor) -> Tensor:
    """A greedy choice would hide an overflow."""
    if logits.isnan().any() or logits.isposinf().any():
        raise UsageError("the model gives logits that are not finite; try model.dtype=float32")
    return logits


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
        usual = "cuda" if torch.cuda.is_available() else "cpu"
        device = usual if settings.device == "auto" else settings.device
        with blaming(f"using model.device={device}"):
            self.device = torch.empty(0, device=device).device
        seq2seq, causal = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForCausalLM
        self._auto: Any = seq2seq if self.config.is_encoder_decoder else causal
        self._last: tuple[list[int], Entries] = ([], [])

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

    def _complete(self, requests: Sequence[Request]) -> list[Reply]:
        prompts = [self.prompt(request.messages) for request in requests]
        # Sorted, prompts that start alike are neighbours, and their start is computed once.
        order = sorted(range(len(prompts)), key=lambda i: (requests[i].max_tokens, prompts[i]))
        size = self.settings.batch if self.config.is_encoder_decoder or self._shares else 1
        replies = {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            asked = [requests[i] for i in batch]
            outputs = self._write([prompts[i] for i in batch], asked, Sampler(asked))
            for i, written in zip(batch, outputs, strict=True):
                reply = self.reply(prompts[i], written, requests[i].max_tokens)
                replies[i] = self._keep(requests[i], reply)
        return [replies[i] for i in sorted(replies)]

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
        filler, encoder = stops[0] if stops else 0, self.config.is_encoder_decoder
        unpadded = [torch.tensor(prompt, device=self.device) for prompt in prompts]
        side, start = ("right", 1) if encoder else ("left", width)
        tokens = pad_sequence(unpadded, True, filler, side)
        mask = pad_sequence([*map(torch.ones_like, unpadded)], True, 0, side)
        limits = tokens.new_tensor([start + request.max_tokens for request in requests])
        options = {"eos_token_id": stops or None, "pad_token_id": filler}
        generate = partial(self.network.generate, logits_processor=[sampler], **options)
        if not (self._shares and min(map(len, prompts)) > 1):
            output = generate(tokens, attention_mask=mask, max_new_tokens=int(limits.max()) - start)
            return output[:, start:].tolist()

        # A reply that has ended leaves the batch, so that a long one does not hold up the rest.
        cache, rows = self._prefill(prompts, width), torch.arange(len(tokens), device=self.device)
        written: dict[int, list[int]] = {}

        def ended(tokens: Tensor) -> Tensor:
            stopped = torch.isin(tokens[:, -1], rows.new_tensor(stops))
            return stopped | (tokens.shape[1] >= limits[rows])

        while len(rows):
            tokens = generate(
                input_ids=tokens,
                attention_mask=pad(mask[rows], (0, tokens.shape[1] - start), value=1),
                past_key_values=cache,
                max_new_tokens=int(limits.max()) - tokens.shape[1],
                stopping_criteria=[lambda ids, _scores, **_: ended(ids).any().expand(len(ids))],
            )
            written.update(zip(rows.tolist(), tokens[:, start:].tolist(), strict=True))
            going = (~ended(tokens)).nonzero()[:, 0]
            rows, tokens = rows[going], tokens[going]
            cache.batch_select_indices(going)
            sampler.rows = [sampler.rows[row] for row in going]
        return list(written.values())

    def _prefill(self, prompts: list[list[int]], width: int) -> DynamicCache:
        """Each prompt but for its last token, read alone so that no padding is computed."""
        entries = [self._read(prompt[:-1]) for prompt in prompts]

        def stacked(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat([pad(part, (0, 0, width - 1 - part.shape[2], 0)) for part in parts])

        layers = (zip(*pairs, strict=True) for pairs in zip(*entries, strict=True))
        return DynamicCache([(stacked(keys), stacked(values)) for keys, values in layers])

    def _read(self, tokens: list[int]) -> Entries:
        last, entries = self._last
        shared = sum(takewhile(bool, map(int.__eq__, last, tokens)))
        cache = DynamicCache([(k[:, :, :shared], v[:, :, :shared]) for k, v in entries if shared])
        if rest := tokens[shared:]:
            fresh = torch.tensor([rest], device=self.device)
            self.network.base_model(input_ids=fresh, past_key_values=cache, use_cache=True)
        self._last = tokens, [(layer.keys, layer.values) for layer in cache.layers]
        return self._last[1]

    @property
    def architecture(self) -> Any:
        if type(self.config) not in (mapping := self._auto._model_mapping):
            raise UsageError(f"{self.name} is a {self.config.model_type}, which writes no text")
        return mapping[type(self.config)]

    @cached_property
    @torch.inference_mode(False)  # a layer that learns as it reads differentiates its weights
    def network(self) -> Any:
        options = {"dtype": getattr(torch, self.settings.dtype), "output_loading_info": True}
        network, found = load(self._auto.from_pretrained, self.name, **options)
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
        self.rows = [
            (r.temperature, torch.Generator().manual_seed(r.seed % 2**63)) for r in requests
        ]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = check_finite(scores).float().clone()
        for row, (temperature, generator) in enumerate(self.rows):
            if temperature > 0:
                uniform = torch.rand(scores.shape[1], generator=generator)
                scores[row] -= temperature * (-uniform.log()).log().to(scores.device)
        return scores


def revision(name: str) -> str | None:
    """The commit that a hub model is read from. A folder of one's own has none."""
    return extract_commit_hash(load(cached_file, name, filename=transformers.CONFIG_NAME), None)


def _rope_switch(config: Any) -> int:
    """The length past which longrope gives all positions other frequencies; 0 for other models."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
