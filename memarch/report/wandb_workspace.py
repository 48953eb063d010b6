"""The layout of one sweep's wandb workspace. It needs the `workspace` extra.

wandb_process.py runs it by its path, so it may import nothing of memarch.
"""

from typing import Any


def build_workspace(entity: str, project: str, group: str) -> Any:
    from wandb_workspaces import expr, workspaces
    from wandb_workspaces.reports import v2 as reports

    axes = ("delay", "interference", "bytes")
    curves = [reports.MediaBrowser(media_keys=[f"recall/{axis}"]) for axis in axes]
    sections = {
        "Recall": curves,
        "Results": [reports.WeavePanelSummaryTable(table_name=n) for n in ("scorecard", "results")],
        "Training": [
            reports.LinePlot(x=f"{section}/step", y=[f"{section}/{metric}"])
            for section in ("live", "train")
            for metric in ("loss", "validation")
        ],
    }
    in_group = expr.And(expr.Metric("Group") == group)
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=f"memarch {group}",
        sections=[workspaces.Section(name=k, panels=v, is_open=True) for k, v in sections.items()],
        runset_settings=workspaces.RunsetSettings(filters=in_group),
    )
