"""Finding the card, and the versions that the report names."""

import importlib.metadata
import platform
import warnings

from benchmarks.gpu_check.ledger import Ledger, Result
from benchmarks.gpu_check.worker import work

PACKAGES = ("torch", "triton", "fla-core", "numba")


def describe(ledger: Ledger, device: str) -> None:
    work(ledger, {"machine": lambda: _described(device)})


def _described(device: str) -> Result:
    import torch  # here, so that its absence is this item's result

    with warnings.catch_warnings(record=True) as said:  # such as that the driver is too old
        warnings.simplefilter("always")
        if device == "cuda" and not torch.cuda.is_available():
            why = "".join(f" ({' '.join(str(warning.message).split())})" for warning in said)
            return {"status": "skipped", "detail": f"torch {torch.__version__} sees none{why}"}
    torch.ones(1, device=device).item()
    found = {p: d.version for p in PACKAGES for d in importlib.metadata.distributions(name=p)}
    versions = [f"{package} {found.get(package, 'missing')}" for package in PACKAGES]
    return {
        "card": torch.cuda.get_device_name() if device == "cuda" else None,
        "versions": ", ".join([f"Python {platform.python_version()}", *versions]),
    }
