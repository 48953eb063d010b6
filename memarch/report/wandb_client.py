"""wandb, kept in a process of its own.

There it cannot hold up a job, wait for ever, or take over a run that the caller has open.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from memarch.errors import UsageError

PATIENCE = "WANDB_FINISH_TIMEOUT"
"""wandb's own variable for the seconds to wait. Here it limits every request."""
SECONDS = 120.0
ONE_RUN = tuple(
    f"WANDB_{name}"
    for name in (
        "RUN_ID",
        "SWEEP_",
        "LAUNCH",
        "RESUME",
        "FORK_FROM",
        "NAME",
        "NOTES",
        "CONFIG_PATHS",
    )
)
"""How the variables begin that name a single run, as those of `wandb agent` do."""


class WandbError(OSError):
    pass


class Client:
    """Requests run in order. After one has failed, the rest fail with it."""

    def __init__(self, process: subprocess.Popen[str], seconds: float) -> None:
        self.process, self.seconds = process, seconds
        self.thread = ThreadPoolExecutor(1)
        self.failure: str | None = None

    def ask(self, request: str, /, **arguments: Any) -> Any:
        return self.tell(request, **arguments).result()

    def tell(self, request: str, /, **arguments: Any) -> Future[Any]:
        """Without waiting."""
        return self.thread.submit(self._exchange, json.dumps([request, arguments]))

    def _exchange(self, line: str) -> Any:
        assert self.process.stdin and self.process.stdout
        if self.failure is None:
            started, answer = time.monotonic(), {}
            with contextlib.suppress(OSError, ValueError):  # the process has ended
                print(line, file=self.process.stdin, flush=True)
                answer = json.loads(self.process.stdout.readline())
            if "result" in answer:
                return answer["result"]
            late = time.monotonic() - started >= self.seconds
            ended = f"no answer in {self.seconds:g} s; {PATIENCE} sets that" if late else "it died"
            self.failure = answer.get("error", ended)
        raise WandbError(self.failure)


@contextlib.contextmanager
def connect(folder: Path, mode: str, as_trial: bool = False) -> Iterator[Client]:
    """wandb writes only under `folder`. A trial keeps the run that `wandb agent` named."""
    hidden = (PATIENCE, "WANDB_SERVICE", *(() if as_trial else ONE_RUN))
    variables = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
    variables |= {f"WANDB_{n}_DIR": str(folder / n.lower()) for n in ("DATA", "CACHE", "ARTIFACT")}
    variables |= {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": mode}
    variables["WANDB_DIR"] = str(folder.parent)
    script, seconds = Path(__file__).with_name("wandb_process.py"), _seconds()
    with subprocess.Popen(
        [sys.executable, "-P", script, str(seconds)],
        env=variables,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        client = Client(process, seconds)
        try:
            yield client
        except BaseException:
            process.kill()
            raise
        finally:
            client.thread.shutdown()
            with contextlib.suppress(OSError):  # a request that it never read
                process.communicate()


def _seconds() -> float:
    try:
        seconds = float(os.environ.get(PATIENCE) or 0)
    except ValueError as error:
        raise UsageError(f"{PATIENCE} must be a number of seconds") from error
    return seconds if seconds > 0 else SECONDS
