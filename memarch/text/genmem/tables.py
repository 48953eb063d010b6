"""The tables and charts that a run adds to report.html."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from memarch.results.extras import Extra, Value, chart, note, table
from memarch.results.settings import DEFAULT
from memarch.results.statistics import over_seeds, paired_difference, share_interval
from memarch.text.genmem.metrics import HITS, OUTCOMES, TOP, Event, select
from memarch.text.genmem.settings import PipelineSettings
from memarch.text.genmem.stages import Stage

STAGES = {"align": "alignment", "mid": "mid-training", "rl": "GRPO"}
READING = (
    "The score is the task accuracy on held-out probes, scored before the first block of the "
    "stream and after each. Every method starts from the same bank and has the same executor. All "
    "but no_rl share the retriever's and the evolver's writing too, so the baselines differ from "
    "genmem only in how they find an entry. Of the baselines, only labelled_keys is given the "
    "labelled queries that the policy was trained on. Brackets are 95% intervals over one seed's "
    "tasks: they leave out the variation of training, which needs more seeds."
)


@dataclass(frozen=True)
class Exhibits:
    settings: PipelineSettings
    stages: Mapping[str, Stage]
    variant: str

    def extras(self, method: str) -> list[Extra]:
        """What all methods share is in each one's record, and is shown once."""
        own = select(self.stages["loop"].result, method=method)
        return [note("Reading GenMem's results", READING), *self._method(own), *self._training()]

    def _method(self, events: list[Event]) -> Iterator[Extra]:
        method, last = events[0]["method"], events[-1]["block"]
        probes = [select(events, phase="probe", block=block) for block in range(last + 1)]
        tasks, reads = select(events, phase="stream"), "hit_at_1" in events[-1]
        rivals = select(self.stages["loop"].result, method="genmem", phase="probe", block=last)
        gap = None
        if rivals and method != "genmem":
            gains = [a["correct"] - b["correct"] for a, b in zip(probes[-1], rivals, strict=True)]
            gap = paired_difference(np.array([gains], float))
        accuracies = (_shown(part, "correct")[0] for part in (probes[0], probes[-1], tasks))
        yield self._table(
            "Task accuracy",
            ["method", "probes, before", "probes, after", "stream", "after, less genmem's"],
            [[method, *accuracies, gap and gap.text("+")]],
            "The difference from genmem is paired, over the same probes.",
        )
        if reads:
            names = self._hit_names()
            columns, row = ["method", *names.values()], [method, *_shown(probes[-1], *names)]
            text = "A topic with no entry is a miss. The ids that a baseline gives have no meaning."
            yield self._table("Retrieval after the last block", columns, [row], text)
        if "operation" in tasks[0]:
            yield self._operations(method, tasks)
        for name, label in {"correct": "accuracy", **(HITS if reads else {})}.items():
            line = [(b, *share_interval([p[name] for p in part])) for b, part in enumerate(probes)]
            yield chart(self._title(f"Probes' {label}"), {method: line}, x="block", y=label)

    def _operations(self, method: str, tasks: list[Event]) -> Extra:
        done = [{name: task["operation"] == name for name in OUTCOMES} for task in tasks]
        shares = _shown(done, *OUTCOMES)
        distances = [task["edit_distance"] for task in tasks if "edit_distance" in task]
        reasons = Counter(task["reason"] for task in tasks if "reason" in task)
        rejections = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
        return self._table(
            "The evolver's operations",
            ["method", *OUTCOMES, "edit distance", "rejections"],
            [[method, *shares, over_seeds(distances).text() if distances else None, rejections]],
            "Shares of the stream's tasks. Edit distance is over revisions and merges.",
        )

    def _training(self) -> Iterator[Extra]:
        book, names = self.stages["codebook"].result, self._hit_names()
        (_, _, entries), width = book["fits"][0], self.settings.loop.candidates
        held_out = self.stages["held_out"].result
        rows: list[list[Value]] = [
            [f"after {STAGES[stage]}", len(scores), *_shown(scores, *names)]
            for stage, scores in held_out.items()
        ]
        chances = [f"{min(count / entries, 1):.3f}" for count in (width, 1, TOP)]
        rows.append(["chance", None, *chances, *[None] * (len(names) - len(chances))])
        columns = ["policy", "queries", *names.values()]
        text = "On the first bank. Chance's candidate hit bounds what reranking alone could do."
        yield self._table("The policy on held-out queries", columns, rows, text)
        capacity, count = math.prod(self.settings.codebook.levels), len(book["addresses"])
        rows = [
            [weight, f"{loss:.3g}", count, leaves, capacity, f"{leaves / capacity:.2%}"]
            for weight, loss, leaves in book["fits"]
        ]
        columns = ["cosine weight", "loss", "experiences", "leaves used", "of", "leaf use"]
        text = "The first row is used; weight 0 is Euclidean. Loss is the mean squared error."
        yield self._table("Codebooks", columns, rows, text)
        for stage, label in STAGES.items():
            if lines := {name: line for name, line in self.stages[stage].result.items() if line}:
                y = "reward" if stage == "rl" else "loss"
                yield chart(self._title(f"The {y} in {label}"), lines, x="step", y=y)
        rows = [[name, s.cpu_seconds, f"stages/{s.id}"] for name, s in self.stages.items()]
        yield self._table("Stages", ["stage", "CPU seconds", "folder"], rows, "")

    def _hit_names(self) -> dict[str, str]:
        levels = range(1, len(self.settings.codebook.levels) + 1)
        return HITS | {f"prefix_hit_{level}": f"prefix {level}" for level in levels}

    def _table(
        self, title: str, columns: Sequence[str], rows: Sequence[Sequence[Value]], text: str
    ) -> Extra:
        seeded = [[*row, self.settings.seed] for row in rows]
        return table(self._title(title), [*columns, "seed"], seeded, text=text)

    def _title(self, title: str) -> str:
        return title if self.variant == DEFAULT else f"{title} ({self.variant})"


def _shown(events: Sequence[Event], *names: str) -> list[str]:
    return [share_interval([event[name] for event in events]).text() for name in names]
