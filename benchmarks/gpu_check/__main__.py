"""Test the kernels on this machine's GPU, train each family there, and time both.

A failure, crash or hang costs only its own item. A job whose steps stay eager fails.
"""

import argparse
import contextlib
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.gpu_check.ledger import Ledger
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.stage import Stage

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 520
ENDS = {"machine": 0.2, "tests": 0.3, "gpu_jobs": 0.6, "seeds": 0.72, "timings": 1.0}
"""The share of the time by which each stage is over. What one leaves goes to the next."""
ITEM_SHARE = 0.2
"""An item that takes this much of the time has hung."""
MOST_WORKERS = 8
TICK_SECONDS, REPORT_SECONDS = 0.2, 2


def stages_for(scratch: Path, device: str, workers: int, seconds: float) -> dict[str, Stage]:
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    shared = {
        "PYTHONPATH": os.pathsep.join(paths),
        "TRITON_INTERPRET": str(int(device == "cpu")),
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    shared |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    size, on_card = ("full", "full") if device == "cuda" else ("tiny", "interpreted")
    helpers, stages = max(1, workers // 2), {}

    def add(name: str, call: list[str], count: int, limit: float, **environment: str) -> None:
        function, *arguments = call
        command = [sys.executable, "-m", "benchmarks.gpu_check.worker"]
        command += [f"benchmarks.gpu_check.{function}", str(scratch / name), *arguments]
        stages[name] = Stage(command, Ledger(scratch / name), count, limit, shared | environment)

    limit = ITEM_SHARE * seconds
    add("machine", ["machine:describe", device], 1, limit)
    add("tests", ["kernel_tests:run_tests", device, str(ROOT / "tests/kernels")], workers, limit)
    # This only fills Triton's cache. FLA must not keep what it tuned on a busy card.
    add("compiling", ["timings:time_kernels", device], helpers, math.inf, FLA_CACHE_RESULTS="0")
    add("cpu_jobs", ["jobs:families", "cpu", size], helpers, math.inf, CUDA_VISIBLE_DEVICES="")
    add("gpu_jobs", ["jobs:families", device, on_card], workers, 1.5 * limit)
    add("seeds", ["jobs:seeds", device, size, str(workers)], workers, limit)
    add("timings", ["timings:time_kernels", device], 1, limit)
    return stages


def check(stages: dict[str, Stage], seconds: float, workers: int, path: Path) -> int:
    began = time.monotonic()

    def wait(names: list[str], share: float, write: Callable[[], object]) -> None:
        due = 0.0
        while any(stages[n].running for n in names) and time.monotonic() < began + share * seconds:
            if time.monotonic() > due:
                write()
                due = time.monotonic() + REPORT_SECONDS
            time.sleep(TICK_SECONDS)
            for stage in stages.values():
                stage.tend()
        for name in names:
            stages[name].stop()

    stages["machine"].start()
    wait(["machine"], ENDS["machine"], lambda: None)
    machine = next(iter(stages["machine"].results().values()), {"detail": "time ran out"})
    if machine.get("status") != "ok":
        why = machine["detail"].strip().splitlines()[-1]
        print(f"gpu-check: no usable GPU, so nothing was checked: {why}")
        return 1

    def write(progress: str = "Still running.") -> Report:
        names = ("tests", "gpu_jobs", "cpu_jobs", "seeds", "timings")
        report = Report(machine, **{n: stages[n].results() for n in names}, workers=workers)
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(report.markdown(progress), encoding="utf-8")
        draft.replace(path)
        return report

    path.parent.mkdir(parents=True, exist_ok=True)
    stages["cpu_jobs"].start()
    for names in (["tests", "compiling"], ["gpu_jobs"], ["seeds"], ["timings"]):
        print(f"{time.monotonic() - began:3.0f} s: {names[0]}", file=sys.stderr, flush=True)
        for name in names:
            stages[name].start()
        wait(names, ENDS[names[0]], write)
    wait(["cpu_jobs"], 1.0, write)
    report = write(f"It took {time.monotonic() - began:.0f} s.")
    print(f"{path.read_text(encoding='utf-8')}\nWrote {path}")
    return int(not report.passed)


def main() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"), help="for gpu-check.md")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="default %(default)s")
    parser.add_argument(
        "--workers",
        type=int,
        default=min(max(1, cores // 2), MOST_WORKERS),
        help="processes that share the GPU (default %(default)s)",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="with no GPU: tiny sizes, Triton's interpreter"
    )
    options = parser.parse_args()
    if min(options.seconds, options.workers) < 1:
        parser.error("--seconds and --workers must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        device = "cpu" if options.rehearse else "cuda"
        stages = stages_for(Path(scratch), device, options.workers, options.seconds)
        for stage in stages.values():
            cleanup.callback(stage.stop)
        try:
            return check(stages, options.seconds, options.workers, options.out / "gpu-check.md")
        except OSError as fault:
            parser.error(str(fault))
        except KeyboardInterrupt:
            return 130


if __name__ == "__main__":
    sys.exit(main())
