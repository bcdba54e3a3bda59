"""The report's tables, which the text and the page both show."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from halomem._report.figures import COPIES, SPILLS, Data, total
from halomem._report.units import seconds, size, span

_CAUSES = {
    "written_ahead": "Copied out ahead of need",
    "written_on_demand": "Copied out when its room was needed, which may stall",
    "fetched_ahead": "Copied back ahead of need",
    "fetched_on_demand": "Copied back when it was needed, which stalls",
    "rebuilt": "Dropped, and computed again",
    "spilled_new": "Spilled: a new tensor found no room",
    "spilled_use": "Spilled: a tensor found no room to come back to",
    "used_in_host": "Worked on in host memory, across the link",
}
_count = "{:,}".format


@dataclass
class Table:
    title: str
    # Each column's heading, and how to show its numbers. None for a column of text.
    columns: Mapping[str, Callable[[Any], str] | None]
    rows: list[list[Any]]
    note: str = ""

    def shown(self, row: list[Any]) -> list[str]:
        pairs = zip(self.columns.values(), row, strict=True)
        return [show(value) if show else value for show, value in pairs]


def kinds(report: Data) -> Table | None:
    if not (trace := report["trace"]):
        return None
    peak = trace["peak_live_bytes"]
    rows = [[kind, held, held / peak] for kind, held in trace["peak_by_kind"].items()]
    return Table("At the peak", {"Kind": None, "Size": size, "Share": "{:.1%}".format}, rows)


def tiers(report: Data) -> Table | None:
    if not (stats := report["stats"]):
        return None
    rows = [
        [tier["name"], tier["used"]["high_water"], tier["reserved"]["high_water"], tier["capacity"]]
        for tier in [stats["fast"], *stats["others"], stats["slow"]]
    ]
    return Table("Tiers", {"Tier": None, "Peak in use": size, "Reserved": size, "Of": size}, rows)


def sites(report: Data) -> Table:
    title, columns = "By module and source line", {"Line": None, "Module or function": None}
    if not (trace := report["trace"]):
        keys = ("bytes_per_pass", "accesses", "bytes_moved")
        rows = [[*_split(s["name"]), *(s[key] for key in keys)] for s in report["stats"]["sites"]]
        return Table(title, {**columns, "Per pass": size, "Accesses": _count, "Copied": size}, rows)
    figures: dict[str, tuple[str, Callable[[Any], str] | None]] = {
        "kind": ("Kind", None),
        "bytes_at_peak": ("At the peak", size),
        "objects": ("Objects", _count),
        "accesses": ("Accesses", _count),
        "bytes_moved": ("Copied", size),
        "bytes_rebuilt": ("Rebuilt", size),
        "bytes_spilled": ("Spilled", size),
        "bytes_across_link": ("In host memory", size),
        "mean_lifetime": ("Mean life", lambda time: span(time, trace["has_times"])),
        "mispredicted": ("Mispredicted", _count),
    }
    if not trace["has_lifetimes"]:
        del figures["mean_lifetime"], figures["mispredicted"]
    rows = [[*_split(site["name"]), *(site[key] for key in figures)] for site in trace["sites"]]
    left_out = trace["sites_left_out"]
    note = f"{left_out:,} smaller rows are left out." if left_out else ""
    return Table(title, {**columns, **dict(figures.values())}, rows, note)


def _split(name: str) -> tuple[str, str]:
    """A site's line and module. A bound tensor's site is its name and its kind."""
    if found := re.fullmatch(r"(.*?:\d+|backward)(?: (.*))?", name, re.DOTALL):
        return found[1], found[2] or ""
    return "", re.sub(r" ?\((parameter|gradient|state)\)$", "", name) or "(unnamed)"


def moves(report: Data) -> Table | None:
    title, trace, stats = "Copies, rebuilds and spills, by cause", report["trace"], report["stats"]
    if not trace:
        names = ("written_back", "fetched", "on_demand", "recomputed", "spilled", "across_link")
        rows = [[name.replace("_", " ").capitalize(), stats[f"bytes_{name}"]] for name in names]
        return Table(title, {"Cause": None, "Size": size}, rows)
    rows = [[_CAUSES[cause], it["count"], it["bytes"]] for cause, it in trace["moves"].items()]
    return Table(title, {"Cause": None, "Count": _count, "Size": size}, rows)


def steps(report: Data) -> Table | None:
    if not (trace := report["trace"]) or not trace["run"]:
        return None
    late = ("written_on_demand", "fetched_on_demand")
    rows = [
        [step[key] for key in ("number", "time", "stalls", "stall_seconds")]
        + [total(step["moves"], *causes) for causes in (late, COPIES, ("rebuilt",), SPILLS)]
        for step in reversed(trace["steps"])
    ]
    columns = {"Step": _count, "Time": seconds, "Stalls": _count, "Stalled": seconds}
    sizes = dict.fromkeys(["On demand", "Copied", "Rebuilt", "Spilled"], size)
    note = "A stall waits for a copy on demand, or for one that began ahead and is late."
    return Table("Steps and their stalls", {**columns, **sizes}, rows, note)


def latencies(report: Data) -> Table:
    rows, trace = [], report["trace"]
    if stats := report["stats"]:
        for name, key in [("Stall", "stalls"), ("Copy out", "write_backs"), ("Copy in", "fetches")]:
            rows.append([name, *(stats[key][it] for it in ("count", "p50", "p99", "max"))])
    timed = trace["steps"] if trace and trace["has_times"] else []
    # The first step includes all that came before it.
    if times := sorted(step["time"] for step in timed if step["number"] > 1):
        ranks = (math.ceil(share * len(times)) - 1 for share in (0.5, 0.99, 1))
        rows.append(["Step after the first", len(times), *(times[rank] for rank in ranks)])
    columns = {"Of": None, "Count": _count, "p50": seconds, "p99": seconds, "Longest": seconds}
    return Table("Latency", columns, [row for row in rows if row[1]])


def lifetimes(report: Data) -> Table | None:
    if not (score := report["trace"] and report["trace"]["lifetimes"]["score"]):
        return None
    found, missed, false_alarms = score["found"], score["missed"], score["false_alarms"]
    rows = [
        ["Permanent", found, false_alarms],
        ["Temporary", missed, score["objects"] - found - missed - false_alarms],
    ]
    columns = {"Predicted": None, "Was permanent": _count, "Was temporary": _count}
    note = "A wrong guess picks the wrong pool. It can cost memory, never a result."
    return Table("Predicted against real lifetimes", columns, rows, note)


def budgets(report: Data) -> Table | None:
    if not (curve := report["trace"] and report["trace"]["simulated"]):
        return None
    rows = [
        [it["budget_bytes"], f"{it['card']} GiB" if it["card"] else ""]
        + ([-1, -1] if it["spills"] else [it["speed"], it["host_bytes"]])
        for it in curve["points"]
    ]
    note = (
        f"Forecast by the planner, not measured: from the times of this machine's kernels, and "
        f"{'the measured' if curve['link_is_measured'] else 'an assumed'} link of "
        f"{size(curve['link_bytes_per_second'])}/s. A card has a budget of 1.6 GiB less than its "
        "memory. The first steps may take more host memory."
    )
    columns: dict[str, Callable[[Any], str] | None] = {
        "Budget": size,
        "Card": None,
        "Speed": lambda speed: "no plan" if speed < 0 else f"{speed:.0%}",
        "Host memory": lambda count: "" if count < 0 else size(count),
    }
    return Table("Speed against budget (forecast)", columns, rows, note)
