"""Bounding a cache with kvpress's policies, each applied to the same reading of the context."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from memarch.errors import UsageError, unknown
from memarch.text.curves.settings import PRESSES, Policy
from memarch.text.local import LocalModel


def make_press(policy: Policy) -> Any:
    import kvpress

    kind = getattr(kvpress, PRESSES[policy.name])
    # The budget sets the ratio, and the episode sets the seed.
    defaults = {
        f.name: f.default for f in fields(kind) if f.name not in ("compression_ratio", "seed")
    }
    for option, value in policy.options.items():
        key = f"press.{policy.name}.{option}"
        if option not in defaults:
            raise unknown("setting", key, (f"press.{policy.name}.{name}" for name in defaults))
        wanted = type(defaults[option])
        if type(value) not in (wanted, int if wanted is float else wanted) or not value >= 0:
            raise UsageError(f"{key} must be of type {wanted.__name__}, 0 or more; got {value!r}")
    return kind(**policy.options)


def why_unsupported(model: LocalModel) -> str | None:
    from kvpress.presses.base_press import SUPPORTED_MODELS

    if not model.plain_kv:
        return "eviction needs a cache in which every layer keeps every key and value"
    if not issubclass(model.architecture, SUPPORTED_MODELS):
        return f"kvpress does not support {model.architecture.__name__}"
    return None


@dataclass
class Eviction:
    press: Any
    kept: int
    """Tokens, in each head of each layer."""
    cache: DynamicCache = field(default_factory=DynamicCache)
    error: Exception | None = None
    """Why the policy failed. The others go on."""


@contextlib.contextmanager
def evicting(network: Any, evictions: Mapping[str, Eviction], seed: int) -> Iterator[None]:
    """Fill each eviction's cache while the context is read.

    kvpress evicts from a layer after that layer has attended to everything, so no policy changes
    the reading. One pass then gives what a pass under each `with press(network)` would.
    """

    def evict(attention: Any, _inputs: Any, kwargs: dict[str, Any], _output: Any) -> None:
        layer = kwargs["past_key_values"].layers[attention.layer_idx]
        # Scores in half precision tie, and which of the tied tokens stay is then arbitrary.
        hidden, keys, values = (
            t.float() for t in (kwargs["hidden_states"], layer.keys, layer.values)
        )
        dtype = layer.keys.dtype
        attention = attention if dtype == torch.float32 else copy.deepcopy(attention).float()
        for eviction in evictions.values():
            # kvpress rounds down, and the half keeps that clear of floating-point error.
            eviction.press.compression_ratio = 1 - (eviction.kept + 0.5) / keys.shape[2]
            with torch.random.fork_rng([keys.device] if keys.is_cuda else []):
                torch.manual_seed(seed + attention.layer_idx)
                try:
                    kept = eviction.press.compress(attention, hidden, keys, values, None, kwargs)
                    eviction.cache.update(*(part.to(dtype) for part in kept), attention.layer_idx)
                except Exception as error:
                    eviction.error = error

    with contextlib.ExitStack() as hooks:
        for layer in network.model.layers if evictions else ():
            layer.self_attn.rotary_emb = network.model.rotary_emb  # where kvpress looks for it
            hooks.enter_context(layer.self_attn.register_forward_hook(evict, with_kwargs=True))
        yield
