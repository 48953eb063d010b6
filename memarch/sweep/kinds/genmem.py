"""`memarch genmem`: train a memory with generated addresses, and score it against its baselines."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from memarch.digests import digest, fingerprint
from memarch.errors import UsageError
from memarch.results.extras import merged
from memarch.results.records import Record, outline_record
from memarch.results.settings import HOUSEKEEPING, Settings, flatten, without
from memarch.sweep.job import Job, OnProgress
from memarch.sweep.settings import REQUIRED, RunSettings
from memarch.text import genmem
from memarch.text.genmem.settings import ROLES, PipelineSettings
from memarch.text.genmem.stages import CODE
from memarch.text.models import MODEL_CODE, TRANSPORT, ModelSettings, TransportError, require_extra

if TYPE_CHECKING:
    from memarch.text.genmem.inputs import Inputs

PRINTED = ("Task accuracy", "The policy on held-out queries")
COLUMNS = 5
NOT_THE_PROBLEM = (
    *(*HOUSEKEEPING, "seed", "methods", "device", "threads"),
    *(f"{role}.{name}" for role in ROLES for name in TRANSPORT),
)


@dataclass
class GenMemSettings(PipelineSettings, RunSettings):
    out: Path = Path(REQUIRED)
    """The folder for the results and for each finished stage."""


class GenMemJob(Job):
    """Fit codebooks, train a language model to generate addresses, and run it on a stream of tasks
    whose rules change, beside stores that retrieve by content. Each stage is saved, so a rerun
    resumes. The policy also rewrites and edits entries, unless a retriever.* or evolver.* key picks
    a model.

    codebook  Residual k-means on embeddings gives each experience an address.
    align     The policy learns to map texts to addresses and back.
    mid       It is shown an address, a lookup, and then a rewrite or an edit.
    rl        GRPO rewards the format, the right operation, the address's right prefix, and success
              that is owed to memory.
    loop      Beam search finds an entry, which is rewritten as a support for the executor. After
              the task is scored, the evolver retains, revises, merges, clears or inserts. A write
              that is malformed or holds the answer is rejected.

    Runs are ranked together only if their settings, models, plug-ins and stream files are equal.
    """

    kind, command, schema = "genmem", "memarch genmem", GenMemSettings
    refusals = (UsageError, TransportError)
    settings: GenMemSettings

    def __init__(self, values: Mapping[str, Any], classes: tuple[type, ...] = ()) -> None:
        super().__init__(values, classes)
        self.settings.validate()

    @property
    def defaults(self) -> Settings:
        unnamed = vars(ModelSettings(name=""))
        return dict(flatten(dict.fromkeys(ROLES, unnamed))) | super().defaults

    def outline(self, behaviour: list[list[float]]) -> list[Record]:
        s, inputs = self.settings, self._inputs("cpu")
        self.planned["stream_id"] = digest(inputs.stream)
        problem = self._problem(inputs)
        return [
            outline_record(
                task="genmem",
                layer=method,
                seed=s.seed,
                device=self.placed(s.device),
                config=self.config | self.planned,
                problem=problem,
                method={"threads": s.threads},
                defaults=self.defaults | {"weights": problem["weights"]},
                axes=["block"],
                cells=[{"block": block} for block in range(len(inputs.stream.probes))],
                code_id=fingerprint(*MODEL_CODE, *CODE),
            )
            for method in s.methods
        ]

    def is_served_by(self, records: list[Record]) -> bool:
        """Methods are compared with those that ran beside them, and a plug-in may read new data."""
        own = self.settings.methods, self.planned["stream_id"]
        return all((r.config["methods"], r.config["stream_id"]) == own for r in records)

    def check(self, runs_here: bool) -> list[str]:
        if runs_here:
            self._inputs()  # refuses a device that this machine lacks
        return []

    def execute(self, outline: list[Record], report: OnProgress) -> Iterator[Record]:
        from memarch.text.genmem.encoders import quiet_transformers
        from memarch.text.genmem.metrics import block_row, select
        from memarch.text.genmem.pipeline import Pipeline
        from memarch.text.genmem.tables import Exhibits

        logging.getLogger(genmem.__name__).setLevel(logging.INFO)
        torch.set_num_threads(self.settings.threads)
        inputs = self._inputs()
        if self._problem(inputs) != outline[0].problem:
            raise UsageError("a file or a model has changed since the sweep began; run it again")
        with quiet_transformers():
            stages = Pipeline(inputs, self.out, report).run()
        for record in outline:
            method = record.columns["layer"]
            events = select(stages["loop"].result, method=method)
            yield replace(
                record,
                config=record.config | {"stages": [stage.id for stage in stages.values()]},
                columns=record.columns | {"device": torch.device(inputs.device).type},
                rows=[block_row(events, row["block"], inputs.stream.chance) for row in record.rows],
                extras=Exhibits(self.settings, stages, record.columns["variant"]).extras(method),
                seconds=sum(stage.cpu_seconds for stage in stages.values()) / len(outline),
            )

    @classmethod
    def conclude(cls, jobs: Mapping[Job, list[Record]]) -> None:
        from memarch.report.terminal import Printer

        printer = Printer()
        for job, records in jobs.items():
            seed = f", seed {job.settings.seed}" if len(jobs) > 1 else ""
            for table in merged(extra for record in records for extra in record.extras):
                if table["title"].startswith(PRINTED):
                    rows = [
                        ["" if v is None else str(v) for v in r[:COLUMNS]] for r in table["rows"]
                    ]
                    printer.line()
                    printer.line(table["title"] + seed, "bold")
                    printer.table(table["columns"][:COLUMNS], [rows])

    def _problem(self, inputs: "Inputs") -> Settings:
        """The methods of a run share every model, so runs that differ in any are ranked apart."""
        problem = without(dict(flatten(self.config)), NOT_THE_PROBLEM)
        if inputs.stream_source:
            problem["stream.digest"] = inputs.stream_source
        if self.settings.executor.plugin:
            problem["executor.digest"] = inputs.identities["executor"]
        return problem | {"weights": digest(inputs.identities, length=12)}

    def _inputs(self, device: str | None = None) -> "Inputs":
        require_extra("transformers", "sentence_transformers", "sklearn")
        from memarch.text.genmem.encoders import quiet_transformers
        from memarch.text.genmem.inputs import Inputs

        with quiet_transformers():
            return Inputs(self.settings, self.out, device)
