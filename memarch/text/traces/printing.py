"""The tables that a run ends with, from its rows."""

from typing import Any

from memarch.report.terminal import Printer
from memarch.results.failures import KINDS, failed_replies
from memarch.results.statistics import FEW_PROBLEMS
from memarch.text.rows import estimate_in
from memarch.text.traces.conditions import APPEND, STATE

Row = dict[str, Any]


def print_sets(printer: Printer, rows: list[Row]) -> None:
    def line(row: Row) -> list[str]:
        failures = ", ".join(f"{row[k]} {k.replace('_', ' ')}" for k in KINDS if row.get(k))
        counts = f"{row['queries']:,}", row["metric"], _text(row, "accuracy"), failures or "none"
        return [_place(row["task"], row), *counts]

    printer.line(f"{rows[0]['model']}, with 95% intervals over the records", "bold")
    printer.table(("set", "records", "metric", "score", "failed replies"), [map(line, rows)])
    _print_cautions(printer, rows)


def print_conditions(printer: Printer, rows: list[Row]) -> None:
    """One cell's: each condition with all the traces, then the rest of the trace-count curve."""

    def line(row: Row) -> list[str]:
        traces = str(row["traces"]) if "trace_source" in row else ""
        scores = _text(row, "accuracy"), _text(row, "minus_first", "+")
        costs = f"{failed_replies(row)}/{row['replies']}", f"{row['all_tokens']:,.0f}"
        return [row["layer"], row["prompt"], traces, *scores, *costs]

    title = f"{_place(rows[0]['task'], rows[0])}: {rows[0]['metric']}"
    printer.line(f"{title} [95% interval over {rows[0]['queries']} problems]", "bold")
    headings = ("condition", "prompt", "traces", "score", "minus first", "failed", "tokens")
    printer.table(headings, [map(line, rows)])
    _print_cautions(printer, rows)
    if row := next((row for row in rows if "trace_source" in row), None):
        printer.line(
            f"the traces are {row['trace_source']}; of {row['traces'] * row['queries']}, "
            f"{row['traces_cut_off']} were cut off and {row['traces_missing']} empty or filtered"
        )
    if row := next((row for row in rows if row["layer"] == APPEND and "state_lead" in row), None):
        lead = f"{_text(row, 'state_lead', '+')}, {row['state_lead_verdict']}"
        printer.line(f"{STATE} minus {APPEND}: {lead}", "bold")


def _print_cautions(printer: Printer, rows: list[Row]) -> None:
    if any(row["queries"] < FEW_PROBLEMS for row in rows):
        printer.line(f"an interval over fewer than {FEW_PROBLEMS} is too narrow", "yellow")
    if at_limit := sum(row["at_limit"] for row in rows):
        limits = " or ".join(dict.fromkeys(str(r["limit"]) for r in rows if r["at_limit"]))
        printer.line(
            f"{at_limit} replies reached their limit (max_tokens, here up to {limits}), and "
            f"{sum(row['cut_off'] for row in rows)} of them score zero for it",
            "yellow",
        )


def _place(task: str, row: Row) -> str:
    return f"{task} at length {row['length']}" if "length" in row else task


def _text(row: Row, name: str, sign: str = "") -> str:
    return estimate.text(sign) if (estimate := estimate_in(row, name)) else ""
