"""The shapes of the page's charts, which `parts.html` draws. Colours are classes of `page.css`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from halomem._report.figures import Data
from halomem._report.units import size, span

# The width of a chart across the page, and the margins for the labels of any chart.
_WIDE, _LEFT, _RIGHT, _TOP, _BOTTOM = 1100, 76, 16, 20, 24
_CELLS = ["", "dropped", "in host memory", "in fast memory", "copied", "used", "spilled"]


class Shape(NamedTuple):
    tag: str
    style: str
    points: str


@dataclass
class Plot:
    """One drawing. Its methods take coordinates from 0 to 1, rightwards and upwards."""

    title: str
    width: int
    height: int
    shapes: list[Shape] = field(default_factory=list)
    # Groups of shapes, each with its tooltip.
    rows: list[tuple[str, list[Shape]]] = field(default_factory=list)
    dots: list[tuple[str, float, float]] = field(default_factory=list)
    labels: list[tuple[float, float, str, str]] = field(default_factory=list)

    def x(self, share: float) -> float:
        return round(_LEFT + share * (self.width - _LEFT - _RIGHT), 1)

    def y(self, share: float) -> float:
        return round(_TOP + (1 - share) * (self.height - _TOP - _BOTTOM), 1)

    def outline(self, tag: str, style: str, points: Iterable[tuple[float, float]]) -> Shape:
        return Shape(tag, style, " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points))

    def shape(self, tag: str, style: str, points: Iterable[tuple[float, float]]) -> None:
        self.shapes.append(self.outline(tag, style, points))

    def box(self, style: str, left: float, right: float, low: float, high: float) -> Shape:
        corners = [(left, low), (right, low), (right, high), (left, high)]
        return self.outline("polygon", style, corners)

    def label(self, x: float, y: float, text: str, anchor: str) -> None:
        self.labels.append((x, y, text, anchor))

    def across(self, ticks: dict[float, str]) -> None:
        for at, text in ticks.items():
            self.label(self.x(at), self.height - 8, text, "end" if at > 0.95 else "middle")

    def upwards(self, ticks: dict[float, str]) -> None:
        for at, text in ticks.items():
            self.shape("polyline", "grid", [(0, at), (1, at)])
            self.label(_LEFT - 6, self.y(at) + 4, text, "end")


class Chart(NamedTuple):
    # The name for each colour.
    legend: dict[str, str]
    plots: list[Plot]


def _times(trace: Data) -> dict[float, str]:
    time = trace["window"]["time"]
    return {at: span(at * time, trace["has_times"]) for at in (0, 0.25, 0.5, 0.75, 1)}


def memory(trace: Data, budget: int | None) -> Chart:
    """Plot the bytes in fast memory, in host memory and dropped, all to one scale."""
    kinds, columns = trace["window"]["kinds"], trace["window"]["memory"]
    peaks = [max((sum(column[place]) for column in columns), default=0) for place in range(3)]
    # A far larger budget would flatten the chart.
    line = budget if budget and budget < 2 * max(peaks) else 0
    titles = ["Fast tier", "Only in host memory", "Dropped, to be computed again"]
    charts, seen = [], set()
    for place, title in enumerate(titles):
        if not peaks[place]:
            continue
        top = max(peaks[place], line if place == 0 else 0)
        height = max(16, int(170 * top / max(*peaks, line)))
        plot = Plot(title, _WIDE, _TOP + height + _BOTTOM)
        plot.upwards({0: "0", 1: size(top)})
        for count, kind in reversed(list(enumerate(kinds, 1))):
            if any(column[place][count - 1] for column in columns):
                seen.add(kind)
                edge = [
                    ((index + side) / len(columns), sum(column[place][:count]) / top)
                    for index, column in enumerate(columns)
                    for side in (0, 1)
                ]
                plot.shape("polygon", kind, [(0, 0), *edge, (1, 0)])
        if place == 0 and line:
            plot.shape("polyline", "limit", [(0, line / top), (1, line / top)])
            plot.label(plot.x(1), plot.y(line / top) - 5, f"budget {size(line)}", "end")
        plot.across(_times(trace))
        charts.append(plot)
    return Chart({kind: kind for kind in kinds if kind in seen}, charts)


def heat(trace: Data) -> Chart:
    rows, objects = trace["window"]["heat"], trace["window"]["objects"]
    title = f"The {len(rows):,} of {objects:,} objects that hold the most, oldest first"
    plot = Plot(title, _WIDE, _TOP + min(12 * len(rows), 400) + _BOTTOM)
    for index, row in enumerate(rows):
        tip = f"{row['site'] or '(unnamed)'}: {row['kind']}, {size(row['bytes'])}"
        boxes, start, width = [], 0, len(row["cells"])
        for cell, run in groupby(row["cells"]):
            end = start + len(list(run))
            if cell != "0":
                low, high = 1 - (index + 1) / len(rows), 1 - index / len(rows)
                boxes.append(plot.box(f"c{cell}", start / width, end / width, low, high))
            start = end
        plot.rows.append((tip, boxes))
    plot.across(_times(trace))
    seen = sorted({cell for row in rows for cell in row["cells"]} - {"0"})
    return Chart({f"c{cell}": _CELLS[int(cell)] for cell in seen}, [plot])


def lifetimes(trace: Data) -> Chart:
    names = {
        "predicted_temporary": "predicted temporary",
        "predicted_permanent": "predicted permanent",
        "unpredicted": "not predicted",
    }
    bins = trace["lifetimes"]["bins"]
    names = {key: name for key, name in names.items() if any(it[key] for it in bins)}
    most = max(1, *(sum(it[key] for key in names) for it in bins))
    plot = Plot("Objects by their real lifetime", _WIDE // 2, 220)
    plot.upwards({0: "0", 1: f"{most:,}"})
    for index, counts in enumerate(bins):
        low = 0.0
        for key in names:
            high = low + counts[key] / most
            left, right = (index + 0.1) / len(bins), (index + 0.9) / len(bins)
            plot.shapes.append(plot.box(key, left, right, low, high))
            low = high
    ticks = {
        (index + 1) / len(bins): it["up_to"] for index, it in enumerate(bins) if index % 4 == 3
    }
    plot.across({at: span(time, trace["has_times"]) for at, time in ticks.items()})
    return Chart(names, [plot])


def budgets(curve: Data, budget: int | None) -> Chart:
    most = max((point["budget_bytes"] for point in curve["points"]), default=0) or 1
    plot = Plot("Forecast share of full speed", _WIDE // 2, 220)
    plot.upwards({0: "0", 0.5: "50%", 1: "100%"})
    line = []
    for point in curve["points"]:
        x, y = point["budget_bytes"] / most, 0 if point["spills"] else min(point["speed"], 1)
        line += [] if point["spills"] else [(x, y)]
        plot.dots.append(("c6" if point["spills"] else "c5", plot.x(x), plot.y(y)))
        if point["card"]:
            plot.shape("polyline", "grid", [(x, 0), (x, 1)])
            plot.label(plot.x(x) - 3, plot.y(0.35), f"{point['card']} GiB", "end")
    plot.shape("polyline", "curve", line)
    marks = [(budget, "this run", 0.08), (curve["nearly_free_bytes"], "nearly free", 0.2)]
    for at, name, height in marks:
        if at and at <= most:
            plot.shape("polyline", "limit", [(at / most, 0), (at / most, 1)])
            plot.label(plot.x(at / most) - 4, plot.y(height), name, "end")
    plot.across({at: size(at * most) for at in (0, 0.25, 0.5, 0.75, 1)})
    return Chart({"c5": "a plan fits", "c6": "none does"}, [plot])
