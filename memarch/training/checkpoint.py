"""A model and its optimiser in one safetensors file, which holds no code."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from memarch.errors import UsageError
from memarch.files import reusable, write_atomically
from memarch.training.generators import random_states

CHECKPOINT_VERSION = 1

log = logging.getLogger(__name__)


class DamagedCheckpoint(UsageError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    moments: dict[int, dict[str, Tensor]]
    """The optimiser's state by parameter index. Empty once training is over."""
    random_states: dict[str, Tensor]
    progress: dict[str, Any]


def save_checkpoint(
    path: Path, model: nn.Module, optimiser: Sequence[dict[str, Tensor]], progress: dict[str, Any]
) -> None:
    import safetensors.torch  # late: scripts/gpu-check runs jobs without it

    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for index, moments in enumerate(optimiser):
        tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in moments.items()}
    tensors |= random_states(next(model.parameters()).device)
    # Copies, because safetensors refuses tied weights.
    tensors = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    metadata = {"format_version": str(CHECKPOINT_VERSION), "progress": json.dumps(progress)}
    metadata["checksum"] = _checksum(tensors, metadata["progress"])
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_checkpoint(path: Path) -> Checkpoint | None:
    """What training can resume from. None if it has to start again."""
    try:
        return read_checkpoint(path) if reusable(path) else None
    except DamagedCheckpoint as error:
        log.warning("%s; training starts again", error)
        return None


def read_checkpoint(path: Path) -> Checkpoint:
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if (version := int(metadata["format_version"])) <= CHECKPOINT_VERSION:
            return _unpacked(tensors, metadata)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged ({error})") from error
    raise UsageError(f"{path} has checkpoint format {version}; upgrade memarch to read it")


def _checksum(tensors: dict[str, Tensor], progress: str) -> str:
    total = hashlib.sha256(progress.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            total.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def _unpacked(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Checkpoint:
    # The earliest files have no checksum.
    if metadata.get("checksum") not in (None, _checksum(tensors, metadata["progress"])):
        raise ValueError("its checksum does not match")
    weights, moments = {}, dict[int, dict[str, Tensor]]()
    generators = {"random": tensors["random"]}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        if section == "model":
            weights[name] = tensor
        elif section == "optimiser":
            index, _, name = name.partition("/")
            moments.setdefault(int(index), {})[name] = tensor
        elif section == "random":
            generators[key] = tensor
    return Checkpoint(weights, moments, generators, json.loads(metadata["progress"]))
