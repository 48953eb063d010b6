"""A token mixer of transformers as a Memory."""

import contextlib
import copy
import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memarch.errors import UsageError, first_line
from memarch.layers.base import Memory
from memarch.layers.hf_cache import RECURRENT, Caches, Held, classes_beside
from memarch.layers.state import map_tensors, state_tensors
from memarch.layers.wrapping import output_of, require_module
from memarch.ops.arguments import accumulator_dtype
from memarch.ops.parity import relative_error

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values", "layer_past")
TRIAL_PROMPT, TRIAL_SEQUEL = 6, 3


class HFState(NamedTuple):
    cache: Held
    tokens: int


class HFMemory(Memory):
    """Subclass this, and pass a mixer of transformers with the config that it was built from.

    Its cache is the state, and is measured. A new mixer is initialised as its model would do it,
    unless `initialise` is False. One that was taken from a model keeps its weights.

    Attention gets a causal mask, the config's sliding window and its model's rotary encoding. In a
    hybrid model's config, `layer_idx` must be the place of a layer of the mixer's kind. The mixers
    of Mamba-1 and LFM2 are refused in transformers 5.2, and work in 5.27.
    """

    def __init__(
        self, d_model: int, size: int, mixer: nn.Module, config: Any, *, initialise: bool = True
    ) -> None:
        super().__init__(d_model, size)
        self.mixer = require_module(mixer)
        self._takes = set(inspect.signature(mixer.forward).parameters)
        self._attends = hasattr(mixer, "is_causal")  # how transformers marks softmax attention
        self._refuse_unfit(config)
        if initialise:
            _initialise_as_its_model_does(mixer, config)
        index = getattr(mixer, "layer_idx", 0)
        self._caches = Caches(mixer, config, index)
        self._window = self._caches.window(torch.empty(1)) if self._attends else None
        self.rotary, self._rotary_arguments = self._rotary(config, index)
        # A mixer on the meta device cannot be tried, and single steps are right for any.
        on_meta = any(weight.is_meta for weight in self.parameters())
        self.single_steps = on_meta or _needs_single_steps(self)

    def forward(self, x: Tensor, state: HFState | None = None) -> tuple[Tensor, HFState]:
        y, state = self._steps(x, state) if state and self.single_steps else self._step(x, state)
        return y, HFState(map_tensors(self._stored, state.cache), state.tokens)

    def read(self, x: Tensor, state: HFState | None) -> Tensor:
        """Attention takes all queries in one call, at one position and hidden from each other."""
        only_entries = state and not state.cache.keys() & RECURRENT.keys()
        if self._attends and only_entries and not self.single_steps:
            return self._step(x, state, as_queries=True)[0]
        return super().read(x, state)

    def write(self, x: Tensor, state: HFState | None) -> HFState:
        """Some mixers take many tokens only in their first call, so theirs is not cut short."""
        return self(x, state)[1] if self.single_steps else super().write(x, state)

    def _steps(self, x: Tensor, state: HFState) -> tuple[Tensor, HFState]:
        outputs = []
        for token in x.split(1, 1):
            y, state = self._step(token, state)
            outputs.append(y)
        return torch.cat(outputs, 1), state

    def _step(
        self, x: Tensor, state: HFState | None, as_queries: bool = False
    ) -> tuple[Tensor, HFState]:
        """One call of the mixer."""
        if state is None:
            cache, seen = self._caches.empty(x), 0
        else:
            cache, seen = self._caches.holding(_in_dtype(state.cache, x.dtype), x), state.tokens
        overwrites = state is not None and not self._attends
        with _saving_copies() if overwrites else contextlib.nullcontext():
            y = self._mixed(x, cache, seen, as_queries)
        return y, HFState(self._caches.held_in(cache), seen + x.shape[1])

    def _mixed(self, x: Tensor, cache: Any, seen: int = 0, as_queries: bool = False) -> Tensor:
        """The mixer, given what its model would give it."""
        offsets = torch.arange(x.shape[1], device=x.device)
        positions = seen + (0 * offsets if as_queries else offsets)
        given = dict.fromkeys(CACHE_ARGUMENTS, cache) | {
            "use_cache": cache is not None,
            "cache_position": positions,
            "position_ids": positions[None],
            "position_embeddings": self.rotary
            and self.rotary(x, positions[None], **self._rotary_arguments),
            "attention_mask": self._mask(x, seen, as_queries) if self._attends else None,
        }
        return output_of(
            self.mixer, x, **{name: given[name] for name in self._takes & given.keys()}
        )

    def _mask(self, x: Tensor, seen: int, as_queries: bool) -> Tensor:
        """Without one, a lone attention module sees the future."""
        held = min(seen, self._window - 1) if self._window else seen
        columns = torch.arange(-held, x.shape[1], device=x.device)
        age = columns[held:, None] - columns
        if as_queries:
            visible = (age == 0) | (columns < 0)
        else:
            visible = (age >= 0) & (age < self._window) if self._window else age >= 0
        mask = x.new_zeros(visible.shape).masked_fill(~visible, torch.finfo(x.dtype).min)
        return mask[None, None]

    def _stored(self, tensor: Tensor) -> Tensor:
        return self.as_state(tensor) if tensor.is_floating_point() else tensor

    def _rotary(self, config: Any, index: int) -> tuple[nn.Module | None, dict[str, str]]:
        """The rotary encoding belongs to the model, which hands it to each attention layer."""
        found = classes_beside(self.mixer, "RotaryEmbedding")
        found = [cls for cls in found if "Vision" not in cls.__name__]
        wanted = getattr(config, "position_embedding_type", "rope") in ("rope", "rotary")
        if not (found and wanted and "position_embeddings" in self._takes):
            return None, {}
        rotary = found[0](config)
        by_type = "layer_type" in inspect.signature(rotary.forward).parameters
        return rotary, {"layer_type": config.layer_types[index]} if by_type else {}

    def _refuse_unfit(self, config: Any) -> None:
        from transformers import PreTrainedConfig

        name = type(self.mixer).__name__
        if not isinstance(config, PreTrainedConfig):
            raise UsageError(f"pass the config that {name} was built from, got {config!r}")
        if not self._takes.intersection(CACHE_ARGUMENTS):
            raise UsageError(f"{name} takes no cache; wrap it in memarch.StatelessMemory")
        for place, part in self.mixer.named_modules():
            if hasattr(part, "is_causal") and not self._attends:  # it would get no mask
                raise UsageError(f"{name} is more than a token mixer; wrap its `{place}`")
        if config.hidden_size != self.d_model:
            raise UsageError(
                f"the config has hidden_size={config.hidden_size}, and d_model is {self.d_model}; "
                "build it with hidden_size=d_model"
            )
        if not isinstance(getattr(self.mixer, "layer_idx", 0), int):
            raise UsageError(f"build {name} with layer_idx=0, which is its place in the cache")
        if self._attends and config._attn_implementation not in (None, "eager", "sdpa"):
            raise UsageError('build the config with attn_implementation="sdpa" or "eager"')
        if self._attends and getattr(config, "attention_chunk_size", None):
            raise UsageError("chunked attention is not supported; set attention_chunk_size=None")
        if not self.needs_gpu and any(weight.is_cuda for weight in self.mixer.parameters()):
            raise UsageError(
                f"transformers built {name} for its GPU kernels; put needs_gpu = True in "
                f"{type(self).__name__}, or hide the GPU with CUDA_VISIBLE_DEVICES="
            )


def _initialise_as_its_model_does(mixer: nn.Module, config: Any) -> None:
    """In transformers a constructor leaves placeholders, which the model then overwrites."""
    for cls in classes_beside(mixer, "PreTrainedModel")[:1]:
        model = cls(copy.deepcopy(config))
        model.mixer = mixer
        model.initialize_weights()  # skips the modules that a model has initialised or loaded


def _in_dtype(held: Held, dtype: torch.dtype) -> Held:
    """A recurrent state is summed in at least float32, whatever the model's precision."""

    def cast(tensor: Tensor, wide: bool) -> Tensor:
        wanted = accumulator_dtype(dtype) if wide else dtype
        return tensor.to(wanted) if tensor.is_floating_point() else tensor

    return {
        name: map_tensors(partial(cast, wide=name == "recurrent_states"), part)
        for name, part in held.items()
    }


def _saving_copies() -> contextlib.AbstractContextManager[Any]:
    """Caches are made for inference: a mixer overwrites tensors that the backward pass needs."""
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)


@torch.no_grad()
def _needs_single_steps(layer: HFMemory) -> bool:
    """Some mixers, given several tokens, start again from an empty cache without a word.

    Raises UsageError unless single steps give the mixer's own outputs, as computed with no cache.
    """
    device = "cuda" if layer.needs_gpu and torch.cuda.is_available() else "cpu"
    trial = copy.deepcopy(layer).to(device, torch.float32).eval()
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, torch.float32)

    for weight in trial.parameters():  # its own may forget so fast that a lost state is not seen
        weight.copy_(normal(*weight.shape) * (weight.shape[-1] if weight.ndim else 1) ** -0.5)
    x = normal(2, TRIAL_PROMPT + TRIAL_SEQUEL, layer.d_model)
    prompt, sequel = x.split([TRIAL_PROMPT, TRIAL_SEQUEL], 1)

    def agree(ours: Any, theirs: Any) -> bool:
        pairs = zip(state_tensors(ours), state_tensors(theirs), strict=True)
        return all(relative_error(*pair) < (1e-3 if device == "cpu" else 1e-2) for pair in pairs)

    name = type(layer.mixer).__name__
    try:
        expected = trial._mixed(x, None)
        first, state = trial._step(prompt, None)
        stepped = trial._steps(sequel, state)
    except Exception as error:
        raise UsageError(f"{name} failed on a short stream: {first_line(error)}") from error
    if not agree(torch.cat([first, stepped[0]], 1), expected):
        raise UsageError(
            f"{name} gives other outputs from its cache than in one pass; if it is causal, wrap "
            "it in memarch.StatelessMemory"
        )
    try:
        return not agree(trial._step(sequel, state), stepped)
    except Exception:
        return True
