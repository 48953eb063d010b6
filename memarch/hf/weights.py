"""Building the backbone, and keeping what its layers set up through transformers' loading."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from memarch.hf.config import MemarchConfig
from memarch.hf.options import as_arguments
from memarch.hf.plugins import with_plugins
from memarch.layers import registry
from memarch.model.backbone import Backbone
from memarch.model.embedding import Vocabulary
from memarch.training.generators import keeping_random_state, seed_generators


def built_backbone(config: MemarchConfig, seed: int) -> Backbone:
    """Real tensors, even under the meta device, where a layer's own constants would be lost.

    They are drawn on the CPU in float32, so one seed gives the same ones at any precision.
    """
    settings, dtype = config.backbone_settings(), torch.get_default_dtype()
    with with_plugins(), keeping_random_state(), torch.device("cpu"):
        layer = config.layer_class()
        options = as_arguments(layer, config.layer_options)
        seed_generators(seed)
        torch.set_default_dtype(torch.float32)
        try:
            backbone = Backbone(
                lambda: registry.build(
                    layer,
                    config.hidden_size,
                    config.size,
                    config.backend,
                    state_dtype=config.state_dtype,
                    **options,
                ),
                Vocabulary(config.vocab_size, config.vocab_size),
                settings,
            )
        finally:
            torch.set_default_dtype(dtype)
    return backbone if dtype == torch.float32 else backbone.to(dtype)


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def restore(model: nn.Module, built: Mapping[str, Tensor], absent: Collection[str]) -> None:
    """Put back the tensors that the constructors made, now holding the saved values.

    Loading replaces each tensor. That unties shared ones, unfreezes frozen ones, and leaves those
    that were not in the file, such as buffers that are not persistent, uninitialised.
    """
    saved = model.state_dict().keys() - absent
    for name, loaded in list(named_tensors(model)):
        # A sharded or quantised weight has to stay as transformers made it.
        if name in built and not loaded.is_meta and type(loaded) in (Tensor, nn.Parameter):
            own = built[name]
            own.data = loaded.data if name in saved else own.data.to(loaded.device)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, own)


def unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses weights that share memory."""
    seen, copies = set[int](), dict(tensors)
    for name, tensor in tensors.items():
        if type(tensor) is Tensor:
            if (address := tensor.untyped_storage().data_ptr()) in seen:
                copies[name] = tensor.clone()
            seen.add(address)
    return copies
