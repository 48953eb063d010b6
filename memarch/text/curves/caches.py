"""Reading a context into a model's cache, measuring the cache, and continuing from it."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicCache

from memarch.errors import UsageError, blaming
from memarch.text.curves.prompts import Tokens
from memarch.text.local import LocalModel, check_finite

PACKED = 512
"""Tokens of questions in one pass."""


def _tensors(cache: Any) -> list[Tensor]:
    """Whatever a cache holds: keys and values, or recurrent and convolution states."""
    seen, pending = {}, [cache]
    while pending:
        for leaf in tree_leaves(pending.pop()):
            if id(leaf) not in seen and not isinstance(leaf, type | nn.Module):
                seen[id(leaf)] = leaf
                pending.append(getattr(leaf, "__dict__", None))
    return [leaf for leaf in seen.values() if isinstance(leaf, Tensor)]


def cache_bytes(cache: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(cache))


def cache_dtype(cache: Any) -> str:
    dtypes = {str(t.dtype) for t in _tensors(cache) if t.is_floating_point() and t.numel()}
    return "+".join(sorted(dtypes)).replace("torch.", "")


class Reader:
    """Refuses a model unless continuing from its cache equals reading the whole text again."""

    def __init__(self, model: LocalModel) -> None:
        if model.config.is_encoder_decoder:
            raise UsageError(f"{model.name} has an encoder, so no cache precedes the question")
        self.network, self.device, self.name = model.network, model.device, model.name
        self._accepted = accepted = set(inspect.signature(self.network.forward).parameters)
        names = (name for name in ("cache", "cache_params", "state") if name in accepted)
        self._keyword = next(names, "past_key_values")
        # Packing questions needs explicit positions, which ALiBi models ignore or lack.
        self._packs = model.plain_kv and "position_ids" in accepted
        self._packs &= not getattr(model.config, "alibi", False)
        self._verify(model.encode("The red fox lives in Paris, and the old owl in Rome.", True))

    @torch.inference_mode()
    def read(self, tokens: Tokens) -> Any:
        output = self._forward(tokens, use_cache=True, logits_to_keep=1)
        return getattr(output, self._keyword)

    @torch.inference_mode()
    def next_logits(self, cache: Any, position: int, branches: Sequence[Tokens]) -> Tensor:
        """After each branch, which follows `position` tokens of context. `cache` is unchanged."""
        if self._packs:
            size = max(1, PACKED // max(map(len, branches)))
            groups = (branches[i : i + size] for i in range(0, len(branches), size))
            logits = torch.cat([self._packed(cache, position, group) for group in groups])
        else:
            logits = torch.stack([self._stepped(cache, position, branch) for branch in branches])
        return check_finite(logits).float().cpu()

    def _packed(self, cache: Any, position: int, branches: Sequence[Tokens]) -> Tensor:
        """One sequence, under a mask that lets each branch see the cache and itself alone."""
        lengths = torch.tensor(list(map(len, branches)), device=self.device)
        owner = torch.repeat_interleave(lengths)
        offsets = torch.cat([torch.arange(len(branch)) for branch in branches]).to(self.device)
        hidden = ~(owner[:, None] == owner).tril()
        dtype, held = self.network.dtype, cache.get_seq_length()
        mask = torch.zeros(len(owner), held + len(owner), dtype=dtype, device=self.device)
        mask[:, held:].masked_fill_(hidden, torch.finfo(dtype).min)
        ends = lengths.cumsum(0) - 1
        logits = self._forward(
            [token for branch in branches for token in branch],
            past_key_values=DynamicCache([(layer.keys, layer.values) for layer in cache.layers]),
            use_cache=True,
            attention_mask=mask[None, None],
            position_ids=(position + offsets)[None],
            logits_to_keep=ends,
        ).logits[0]
        return logits if "logits_to_keep" in self._accepted else logits[ends]

    def _stepped(self, cache: Any, position: int, branch: Tokens) -> Tensor:
        """A recurrent cache is written in place, and takes one token at a time."""
        cache = copy.deepcopy(cache)
        for at, token in enumerate(branch, position):
            where = torch.tensor([at], device=self.device)
            options = {self._keyword: cache, "cache_position": where, "position_ids": where[None]}
            output = self._forward([token], use_cache=True, **options)
            cache = getattr(output, self._keyword)
        return output.logits[0, -1]

    def _forward(self, tokens: Tokens, **options: Any) -> Any:
        optional = {"logits_to_keep", "cache_position", "position_ids"} - self._accepted
        taken = {name: value for name, value in options.items() if name not in optional}
        return self.network(input_ids=torch.tensor([tokens], device=self.device), **taken)

    @torch.inference_mode()
    def _verify(self, tokens: Tokens) -> None:
        context, branches = tokens[:-6], [tokens[-6:-2], tokens[-2:]]
        with blaming(f"continuing from the cache of {self.name}"):
            found = self.next_logits(self.read(context), len(context), branches)
        wholes = [self._forward(context + branch, use_cache=False) for branch in branches]
        expected = torch.stack([whole.logits[0, -1] for whole in wholes]).float().cpu()
        difference = ((found - expected).std(1) / expected.std(1)).max()
        if difference > max(1e-3, 16 * torch.finfo(self.network.dtype).eps):
            raise UsageError(
                f"the cache of {self.name} cannot be measured: continuing from it differs from "
                f"reading the text whole, by {difference:.1%} of the logits' spread"
            )
