"""The report for a terminal."""

import sys
import textwrap

from halomem._report import answer, tables
from halomem._report.figures import Data
from halomem._report.units import printable, size

START = "halomem report: "
_MOST_ROWS = 15
_WIDTH = 100
_BAR = 30


def render(report: Data) -> str:
    said = report["answer"]
    lines = [START + report["job"], ""]
    for label, sentences in [
        ("Fit", [said["fit"]]),
        ("Cost", [said["cost"]]),
        ("Change", said["changes"]),
        ("Lacks", report["lacks"]),
    ]:
        for index, sentence in enumerate(sentences):
            lines += _wrap(sentence, f"{'' if index else label:<8}")
    for make in [
        *(tables.kinds, tables.tiers, tables.sites, tables.lifetimes),
        *(tables.moves, tables.steps, tables.latencies, tables.budgets),
    ]:
        if (table := make(report)) and table.rows:
            lines += ["", table.title, *_table(table, _MOST_ROWS)]
    return _joined(lines)


def render_plan(report: Data) -> str:
    """The output of `halomem plan`. The report must have a forecast."""
    table, points = tables.budgets(report), report["trace"]["simulated"]["points"]
    assert table is not None
    bars = ["" if it["spills"] else "#" * round(it["speed"] * _BAR) for it in points]
    rows = [[*row, bar] for row, bar in zip(table.rows, bars, strict=True)]
    chart = tables.Table(table.title, {**table.columns, "": None}, rows, table.note)
    recent = report["stats"]["recent"]
    sentences = [f"Unaided, the job needs {size(recent['bytes_needed'])}."]
    if not recent["is_settled"]:
        sentences.append("It ended before it had settled, so this plan is rough.")
    if recent["round"] != "step":
        sentences.append(
            f"No optimizer stepped in these {recent['last']} passes. If the script trains only "
            "later, raise --steps."
        )
    lines = _wrap(f"halomem plan, from {report['job']}", "")
    for sentence in [*sentences, *answer.budgets(report["trace"])]:
        lines += _wrap(sentence, "")
    return _joined([*lines, "", *_table(chart, len(rows))])


def show(text: str) -> None:
    encoding = sys.stdout.encoding
    sys.stdout.write(text.encode(encoding, "replace").decode(encoding))


def _joined(lines: list[str]) -> str:
    return "".join(printable(line).rstrip() + "\n" for line in lines)


def _wrap(text: str, label: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_on_hyphens=False,
    )


def _table(table: tables.Table, most: int) -> list[str]:
    rows = [list(table.columns), *map(table.shown, table.rows[:most])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if show else str.ljust for show in table.columns.values()]
    lines = [
        "".join(f"  {pad(cell, width)}" for pad, cell, width in zip(pads, row, widths, strict=True))
        for row in rows
    ]
    if len(table.rows) > most:
        lines.append(f"  and {len(table.rows) - most:,} more rows, in the HTML and the JSON")
    return lines + _wrap(table.note, "  ")
