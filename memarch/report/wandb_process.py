"""The process that talks to wandb. It is run by its path, so that it imports nothing of memarch.

It reads a request from each line of its input, and answers on a line with a result or an error.
"""

import faulthandler
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any


class Requests:
    def __init__(self) -> None:
        self.run: Any = None
        self.steps: set[str] = set()

    def open(self, **identity: Any) -> None:
        import wandb

        # This process's output, code and load say nothing about the job.
        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            save_code=False,
            sagemaker_disable=True,
            x_disable_meta=True,
            x_disable_stats=True,
        )
        self.run = wandb.init(settings=settings, **identity)
        self.steps.clear()

    def log(self, rows: list[dict[str, Any]]) -> None:
        """A section that has a `step` is plotted against it."""
        for row in rows:
            for step in {key for key in row if key.endswith("/step")} - self.steps:
                self.run.define_metric(step, hidden=True)
                self.run.define_metric(step.removesuffix("step") + "*", step_metric=step)
                self.steps.add(step)
            self.run.log(row)

    def show(self, tables: dict[str, Any], figures: dict[str, Any]) -> None:
        import wandb
        from plotly.graph_objects import Figure

        wandb.Table.MAX_ROWS = wandb.Table.MAX_ARTIFACT_ROWS = sys.maxsize
        shown: dict[str, Any] = {key: wandb.Table(*table) for key, table in tables.items()}
        self.run.log(shown | {key: wandb.Plotly(Figure(own)) for key, own in figures.items()})

    def close(self, summary: Any, config: Any, tags: list[str], failed: bool) -> None:
        run, self.run = self.run, None
        run.config.update(config, allow_val_change=True)
        if tags:
            run.tags = [*run.tags, *tags]
        run.summary.update(summary)
        run.finish(exit_code=int(failed))

    def held(self, entity: str | None, project: str, group: str) -> list[str]:
        """The id of each of the group's runs, and the `record_id` of those that arrived whole."""
        import wandb

        api = wandb.Api()
        path = f"{entity or api.default_entity}/{project}"
        try:
            runs = list(api.runs(path, {"group": group}, per_page=200, lazy=False))
        except ValueError as error:
            if "Could not find project" not in str(error):
                raise
            return []
        return [name for run in runs for name in (run.id, run.summary.get("record_id")) if name]

    def workspace(self, entity: str | None, project: str, group: str) -> str:
        import wandb

        layout = runpy.run_path(str(Path(__file__).with_name("wandb_workspace.py")))
        entity = entity or wandb.Api().default_entity
        return str(layout["build_workspace"](entity, project, group).save().url)


def main(seconds: float) -> None:
    """Each request has this long. Several of wandb's calls would wait for a server for ever."""
    # wandb prints, and its own helper process would keep these pipes open.
    lines, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    requests = Requests()
    for line in lines:
        faulthandler.dump_traceback_later(seconds, exit=True)
        name, arguments = json.loads(line)
        try:
            answer = {"result": getattr(requests, name)(**arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)
        faulthandler.cancel_dump_traceback_later()
    faulthandler.dump_traceback_later(seconds, exit=True)
    if requests.run:  # its job was killed
        requests.run.finish(exit_code=1)
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


if __name__ == "__main__":
    main(float(sys.argv[1]))
