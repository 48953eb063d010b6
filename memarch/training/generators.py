"""The global random generators. A plug-in may draw from any of them."""

import contextlib
import random
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """For building a model in the user's own process, whose generators must not be reseeded."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def random_states(device: torch.device) -> dict[str, Tensor]:
    """Under their names in a checkpoint. A spare normal draw follows a twister's words."""
    _, python_words, python_spare = random.getstate()
    _, numpy_words, place, has_spare, numpy_spare = np.random.get_state()
    python = [*python_words, *([] if python_spare is None else [python_spare])]
    numpy = [*map(int, numpy_words), place, has_spare, numpy_spare]
    states = {
        "random": torch.get_rng_state(),
        "random/python": torch.tensor(python, dtype=torch.float64),
        "random/numpy": torch.tensor(numpy, dtype=torch.float64),
    }
    if device.type == "cuda":
        states["random/cuda"] = torch.cuda.get_rng_state(device)
    return states


def restore_random_states(states: Mapping[str, Tensor], device: torch.device) -> None:
    """Only the first is in every checkpoint."""
    torch.set_rng_state(states["random"])
    if "random/python" in states:
        saved, count = states["random/python"].tolist(), len(random.getstate()[1])
        random.setstate((3, tuple(map(int, saved[:count])), next(iter(saved[count:]), None)))
        *words, place, has_spare, spare = states["random/numpy"].tolist()
        key = np.array(words, np.uint32)
        np.random.set_state(("MT19937", key, int(place), int(has_spare), spare))
    if "random/cuda" in states and device.type == "cuda":
        torch.cuda.set_rng_state(states["random/cuda"], device)
