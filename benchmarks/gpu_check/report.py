"""The verdict, and the page that gives its grounds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.gpu_check.ledger import Result

ACCURACY_GAP = 0.1
"""A GPU draws other episodes than a CPU, so the two jobs differ as two seeds do."""
TRACEBACKS, TRACEBACK_LINES, NAMED_FAILURES = 4, 14, 30
OURS = "triton"

Results = Mapping[str, Result]


@dataclass(frozen=True)
class Report:
    machine: Result
    tests: Results
    gpu_jobs: Results
    cpu_jobs: Results
    seeds: Results
    timings: Results
    workers: int

    @property
    def _stages(self) -> list[Results]:
        """What the verdict rests on. A peer that is absent, slow or wrong is no fault of ours."""
        ours = {n: r for n, r in self.timings.items() if n.endswith(OURS) or "|" not in n}
        jobs = {f"{layer} on the GPU": result for layer, result in self.gpu_jobs.items()}
        on_cpu = {f"{layer} on the CPU": result for layer, result in self.cpu_jobs.items()}
        return [self.tests, jobs, on_cpu, self.seeds, ours]

    @property
    def failures(self) -> dict[str, str]:
        results = (item for stage in self._stages for item in stage.items())
        found = {name: r["detail"] for name, r in results if r["status"] == "failed"}
        on_cpu = _ok(self.cpu_jobs)
        for layer, gpu in _ok(self.gpu_jobs).items():
            if gpu.get("why_eager"):
                found[f"{layer}'s replays"] = gpu["why_eager"]
            if not (cpu := on_cpu.get(layer)):
                continue
            if gpu["statuses"] != cpu["statuses"]:
                found[layer] = f"{gpu['statuses']} on the GPU, {cpu['statuses']} on the CPU"
            elif abs((gpu["accuracy"] or 0) - (cpu["accuracy"] or 0)) > ACCURACY_GAP:
                found[layer] = f"its accuracy is over {ACCURACY_GAP} from the CPU's"
        return found

    @property
    def passed(self) -> bool:
        """An unfinished item may have hung, so it allows no pass."""
        statuses = {result["status"] for stage in self._stages for result in stage.values()}
        return not self.failures and "unfinished" not in statuses and all(map(_ok, self._stages))

    @property
    def verdict(self) -> str:
        counts = Counter(r["status"] for stage in self._stages for r in stage.values())
        word = "FAILED" if self.failures else "PASSED" if self.passed else "INCOMPLETE"
        return (
            f"{word}: {counts['ok']} ok, {len(self.failures)} failed, {counts['skipped']} skipped, "
            f"{counts['unfinished']} unfinished"
        )

    def markdown(self, progress: str) -> str:
        card = self.machine["card"] or "A rehearsal with no GPU; its times mean nothing"
        lines = ["# gpu-check", "", f"**{self.verdict}.** {progress}", ""]
        lines += [f"{card}. {self.machine['versions']}.", *self._failures(), *self._cut_off()]
        return "\n".join([*lines, *self._tests(), *self._jobs(), *self._timings()]) + "\n"

    def _failures(self) -> list[str]:
        lines = ["", "## Failures"] * bool(self.failures)
        for place, (name, detail) in enumerate([*self.failures.items()][:NAMED_FAILURES]):
            kept = detail.strip().splitlines()[-(TRACEBACK_LINES if place < TRACEBACKS else 1) :]
            lines += ["", f"{name}:", "", *(f"    {line[:200]}" for line in kept)]
        return lines

    def _cut_off(self) -> list[str]:
        results = (item for stage in self._stages for item in stage.items())
        lines = [f"- {name}, after {r['age']:.0f} s" for name, r in results if "age" in r]
        return ["", "## Running when time ran out", "", *lines] if lines else []

    def _tests(self) -> list[str]:
        files, statuses = dict[str, Counter[str]](), ("ok", "failed", "skipped", "unfinished")
        for name, result in self.tests.items():
            files.setdefault(name.partition("::")[0], Counter())[result["status"]] += 1
        rows = [[file, *(counts[s] for s in statuses)] for file, counts in files.items()]
        return ["", "## Numeric tests", *_table(["file", *statuses], rows)]

    def _jobs(self) -> list[str]:
        rows = []
        for layer in {**self.gpu_jobs, **self.cpu_jobs}:
            gpu, cpu = self.gpu_jobs.get(layer, {}), self.cpu_jobs.get(layer, {})
            rows.append(
                [
                    *(layer, gpu.get("family") or cpu.get("family")),
                    gpu.get("statuses") or gpu.get("status"),
                    *(side.get(key) for key in ("accuracy", "seconds") for side in (gpu, cpu)),
                    *map(gpu.get, ("warm_up_seconds", "backend", "steps", "captures", "replays")),
                ]
            )
        header = ["layer", "family", "status", "GPU accuracy", "CPU", "GPU seconds", "CPU"]
        header += ["warm-up", "backend", "steps", "captures", "replays"]
        method = (
            f"The GPU's seconds are wall time, with {self.workers} workers sharing it, after a "
            "warm-up that compiles. The CPU's are those of one core."
        )
        return ["", "## Jobs", "", method, *_table(header, rows), *self._jobs_an_hour()]

    def _jobs_an_hour(self) -> list[str]:
        if not (done := _ok(self.seeds)):
            return []
        layer, spans = next(iter(done)).split()[0], [result["span"] for result in done.values()]
        rate = 3600 * len(spans) / (max(end for _, end in spans) - min(start for start, _ in spans))
        line = f"Jobs an hour: {rate:,.0f}, from {len(spans)} seeds of {layer}"
        if cpu := _ok(self.cpu_jobs).get(layer):
            core = 3600 / cpu["seconds"]
            line += f"; {rate / core:.3g} times one CPU core's {core:,.0f}"
        return ["", f"{line}."]

    def _timings(self) -> list[str]:
        calls = dict[tuple[str, str], dict[str, Result]]()
        for name, result in self.timings.items():
            if "|" in name:
                case, mode, contender = name.split("|")
                calls.setdefault((case, mode), {})[contender] = result
        rows, untimed = [], dict[str, None]()
        for call, results in calls.items():
            ours = results.pop(OURS).get("ms")
            timed = [(result["ms"], peer) for peer, result in _ok(results).items()]
            theirs, peer = min(timed, default=(None, None))
            if ours or theirs:
                rows.append([*call, ours, peer, theirs, ours and theirs and theirs / ours])
            for peer, result in results.items():
                if result["status"] != "ok":
                    why = result["detail"].strip().rpartition("\n")[2][:300]
                    untimed[f"- Some calls of {peer} are not timed: {why}"] = None
        method = "Median wall time of one synchronised call, launches included, in bfloat16."
        table = _table(["call", "pass", "ms", "best peer", "its ms", "speed-up"], rows)
        return ["", "## Kernels", "", method, *table, *[""] * bool(untimed), *untimed]


def _ok(results: Results) -> dict[str, Result]:
    return {name: result for name, result in results.items() if result["status"] == "ok"}


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return "" if value is None else str(value)

    lines = [header, ["---"] * len(header), *rows]
    return ["", *(f"| {' | '.join(map(cell, line))} |" for line in lines)]
