"""One process of a stage: `python -m benchmarks.gpu_check.worker MODULE:FUNCTION FOLDER ...`."""

import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks.gpu_check.ledger import Ledger, Result

Items = Mapping[str, Callable[[], Result]]


def work(ledger: Ledger, items: Items) -> None:
    ledger.announce(items)
    for index, run in enumerate(items.values()):
        if ledger.claim(index):
            try:
                result = {"status": "ok"} | run()
            except Exception:
                result = {"status": "failed", "detail": traceback.format_exc()}
            if fault := _device_fault():
                detail = f"{result.get('detail', '')}\nthe GPU's context was lost: {fault}"
                ledger.finish(index, {"status": "failed", "detail": detail})
                sys.exit(1)  # a fresh process takes the next item
            ledger.finish(index, result)


def _device_fault() -> str | None:
    """After an illegal access, every later CUDA call in this process fails."""
    try:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the card is shared
    except RuntimeError as fault:
        return str(fault).partition("\n")[0]
    return None


if __name__ == "__main__":
    function, folder, *arguments = sys.argv[1:]
    pkgutil.resolve_name(function)(Ledger(Path(folder)), *arguments)
