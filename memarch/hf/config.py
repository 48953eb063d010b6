"""A language model's settings. They are worked out once, and a saved config repeats them all."""

from collections.abc import Mapping
from typing import Any

from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from memarch.errors import UsageError, unknown
from memarch.hf.options import as_arguments, as_data, completed
from memarch.hf.plugins import register, with_plugins
from memarch.hf.sizing import fitted
from memarch.layers import registry
from memarch.layers.base import Memory, require_count
from memarch.layers.contract import examine
from memarch.model.settings import BackboneSettings
from memarch.ops.dispatch import check_backend_name
from memarch.units import parse_budget

FORMAT_VERSION = 1
POSITIONS = ("recency", "none")
USUAL_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings", "use_cache"),
    *("tie_word_embeddings", "name_or_path", "torch_dtype", "attn_implementation"),
)
"""What code written for any language model may pass, beyond the base class's settings."""


class MemarchConfig(PreTrainedConfig):
    """`budget` is the bytes of one sequence's whole state, after `budget_tokens` tokens.

    Give it or `size`. With neither, the layer has its default size. `conv` is the width of the
    convolution before each layer, or 0, and `mlp` adds a SwiGLU after it. `position` is "recency",
    which gives stores of entries a sense of order, or "none". A hybrid takes its parts as
    `layer_options={"parts": ["gla", MyMemory]}`, and only there may a layer be offline.
    """

    model_type = "memarch"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012

    def __init__(
        self,
        layer: str | type[Memory] = "gated_deltanet",
        *,
        layer_options: Mapping[str, Any] | None = None,
        size: int | None = None,
        budget: int | str | None = None,
        budget_tokens: int = 256,
        vocab_size: int = 256,
        hidden_size: int = 64,
        num_hidden_layers: int = 2,
        conv: int = 4,
        mlp: bool = True,
        position: str = "recency",
        state_dtype: str = "float32",
        backend: str = "auto",
        format_version: int | None = None,
        **kwargs: Any,
    ) -> None:
        saved = format_version is not None
        if format_version not in (None, FORMAT_VERSION):
            raise UsageError(f"the model has format {format_version}; upgrade memarch to open it")
        self.format_version = FORMAT_VERSION
        self.layer = layer if isinstance(layer, str) else register(layer)
        if not isinstance(layer_options, Mapping | None):
            raise UsageError(f"layer_options must be a dict, got {layer_options!r}")
        self.layer_options = as_data(layer_options or {})
        self.size, self.budget, self.budget_tokens = size, parse_budget(budget), budget_tokens
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.num_hidden_layers, self.conv, self.mlp = num_hidden_layers, conv, mlp
        self.position, self.backend = position, backend
        self.state_dtype = str(state_dtype).removeprefix("torch.")
        self.plugins: list[str] = []  # the layers that are not built in; a saved config lists them
        if not saved:
            self._refuse_unknown(kwargs)
        # transformers would download and run the kernel that one of these names.
        kwargs = {key: value for key, value in kwargs.items() if "_implementation" not in key}
        super().__init__(**{"tie_word_embeddings": False, **kwargs})
        self.use_cache = kwargs.get("use_cache", True)
        self.backbone_settings()
        if not saved:
            with with_plugins():
                self._work_out_layer()

    def backbone_settings(self) -> BackboneSettings:
        """Checked at each call, since transformers sets a config's attributes after it is made."""
        counts = ("vocab_size", "hidden_size", "num_hidden_layers", "budget_tokens")
        require_count(1, **{name: getattr(self, name) for name in counts})
        require_count(0, conv=self.conv)
        check_backend_name(self.backend)
        for name, known in (("position", POSITIONS), ("state_dtype", registry.STATE_DTYPES)):
            if getattr(self, name) not in known:
                raise unknown(name, getattr(self, name), known)
        if not isinstance(self.mlp, bool):
            raise UsageError(f"mlp must be True or False, got {self.mlp!r}")
        if self.tie_word_embeddings:
            raise UsageError("tie_word_embeddings is not supported: the head has its own weights")
        return BackboneSettings(
            self.hidden_size, self.num_hidden_layers, self.conv, self.mlp, self.position
        )

    def layer_class(self) -> type[Memory]:
        with with_plugins():
            if absent := sorted({*self.plugins} - {*registry.list_layers()}):
                raise UsageError(
                    f"the model needs the plug-in layer {absent[0]}, whose code it does not hold; "
                    "pass the class to memarch.hf.register first, or its file to --plugin"
                )
            layer = registry.layer_class(self.layer)
        if layer.card.update == "offline":
            raise UsageError(
                f"{self.layer} is an offline memory, which reads no stream; a language model "
                "needs an online layer, or a hybrid with one"
            )
        return layer

    def _work_out_layer(self) -> None:
        layer = self.layer_class()
        if self.size is not None and self.budget is not None:
            raise UsageError("give size or budget, not both")
        registry.check_options(layer, self.layer_options)
        named = tree_leaves([self.layer, completed(layer, self.layer_options)])
        self.plugins = [
            n for n in registry.list_layers() if n in named and n not in registry.BUILT_IN
        ]
        if self.plugins:  # a layer that looks ahead would show a fine perplexity
            options = as_arguments(layer, self.layer_options)
            options |= {"d_model": self.hidden_size, "size": self.size, "longest": 0}
            examine(self.layer, **options).raise_for_failures()
        if self.budget is not None:
            self.size, self.layer_options = fitted(self)
        elif self.size is None:
            self.size = registry.default_size(layer)
        require_count(layer.min_size, size=self.size)
        self.layer_options = completed(layer, self.layer_options)

    def _refuse_unknown(self, given: Mapping[str, Any]) -> None:
        """transformers would keep a misspelt setting, and build the model without it."""
        known = {*vars(self), *USUAL_KEYS, *PreTrainedConfig().to_dict()} - {"plugins"}
        for key in sorted(given.keys() - known):
            if key in registry.default_options(self.layer_class()):
                raise UsageError(f"{key} is an option of {self.layer}: put it in layer_options")
            raise unknown("setting", key, (name for name in known if not name.startswith("_")))
