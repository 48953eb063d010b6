"""The kernels' numeric tests, each as an item. They find the GPU by themselves."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu_check.ledger import Ledger, Result
from benchmarks.gpu_check.worker import work

# FLA's would spend the time autotuning on tiny shapes. The others do not test the GPU.
LEFT_OUT = ("test_fla*.py", "test_cpu*.py", "test_harness.py", "test_parity_coverage.py")


def run_tests(ledger: Ledger, device: str, folder: str) -> None:
    plugin = _Plugin(ledger, each_file=sys.maxsize if device == "cuda" else 1)
    pytest.main(options_for(folder), plugins=[plugin])
    sys.exit(not plugin.finished)


def options_for(folder: str) -> list[str]:
    ignored = [f"--ignore-glob={folder}/{name}" for name in LEFT_OUT]
    return ["-q", "--tb=short", "-p", "no:cacheprovider", *ignored, folder]


class _Plugin:
    def __init__(self, ledger: Ledger, each_file: int) -> None:
        self.ledger, self.each_file, self.finished = ledger, each_file, False
        self.reports: list[Any] = []

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.reports.append(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)

    def pytest_runtestloop(self, session: Any) -> bool:
        """Files take turns, so that a run that is out of time has met every kernel."""
        items = {report.nodeid: partial(_result, [report]) for report in self.reports}
        seen, turns = Counter[Path](), []
        for test in session.items:
            if "device" in test.fixturenames and seen[test.path] < self.each_file:
                seen[test.path] += 1
                turns.append((seen[test.path], test))
        for _, test in sorted(turns, key=lambda turn: turn[0]):
            items[test.nodeid] = partial(self._run, test)
        work(self.ledger, items)
        self.finished = True
        return True

    def _run(self, test: Any) -> Result:
        self.reports = []
        test.config.hook.pytest_runtest_protocol(item=test, nextitem=None)
        return _result(self.reports)


def _result(reports: list[Any]) -> Result:
    worst = max(reports, key=lambda report: (report.failed, report.skipped))
    return {} if worst.passed else {"status": worst.outcome, "detail": worst.longreprtext}
