"""The report as data: the answer first, then what it rests on."""

import json
from pathlib import Path

from halomem import _native
from halomem._report import answer
from halomem._report.figures import Data

VERSION = 1


def build(
    trace_file: Path | None,
    stats: Data | None = None,
    curve: Data | None = None,
    device: int | None = None,
) -> Data:
    """Build a report from a trace, from a running job's `stats` and `curve`, or from both.

    The `curve` is the forecast, which a trace gets only when its job ends.
    """
    trace = json.loads(_native.analyse(trace_file, device)) if trace_file else None
    if trace and stats:
        # A running job's trace has no end record yet, so drop the note about that.
        trace["notes"] = [note for note in trace["notes"] if not answer.says_cut_short(note)]
        trace["simulated"] = curve
    return {
        "halomem_report": VERSION,
        "job": _job(trace, stats),
        "answer": answer.give(trace, stats),
        "lacks": _lacks(trace, stats),
        "stats": stats,
        "trace": trace,
    }


def _job(trace: Data | None, stats: Data | None) -> str:
    if stats:
        count = f"{stats['steps']:,} steps"
        if stats["recent"] and stats["recent"]["round"] == "pass":
            count = f"{stats['recent']['last']:,} passes"
        return f"{count} under policy {stats['policy']} on {stats['hardware']}"
    if trace and (run := trace["run"]):
        return f"{trace['step_count']:,} steps under policy {run['policy']} on {run['hardware']}"
    if not trace:
        return "No job"
    where = "" if trace["device"] is None else f" on cuda:{trace['device']}"
    return f"{trace['format']}: {trace['objects']:,} objects{where}"


def _lacks(trace: Data | None, stats: Data | None) -> list[str]:
    if trace is None:
        return [
            "Nothing was recorded, so there is no memory over time, heat map, lifetimes, causes of "
            "moves or forecast. Use `halomem run --report FILE` or `enable(report=FILE)`."
        ]
    is_ours, steps, curve = trace["run"] is not None, trace["step_count"], trace["simulated"]
    lacks = {
        f"The trace has only the first {steps:,} steps. The totals and latencies are of all.": (
            stats and stats["steps"] > steps
        ),
        "A trace has no latencies of single copies, and no refused requests. The report of a "
        "running job has both.": is_ours and not stats,
        "The format has no tiers, accesses or moves: every object shows as in fast memory, and no "
        "speed is forecast.": not is_ours,
        "The trace has no times, so time is counted in events.": not trace["has_times"],
        "The trace has no whole step, so all of it is shown.": not steps,
        "No speed is forecast: that takes a run under the policy halo that repeats a step and ends "
        "in order. `halomem plan` gives one.": is_ours and not curve,
        "The forecast ends where weights and state would have to move, and has tiles only if this "
        "run had. `halomem plan` gives all of it.": curve and not curve["is_whole"],
        "Some objects have no source line.": any(
            not site["name"] and site["bytes_at_peak"] > trace["peak_live_bytes"] / 100
            for site in trace["sites"]
        ),
        "The trace does not show how long its objects live, so it has no lifetimes.": (
            not trace["has_lifetimes"]
        ),
        "The trace has no predicted lifetimes.": (
            trace["has_lifetimes"] and not trace["lifetimes"]["score"]
        ),
    }
    return [lack for lack, applies in lacks.items() if applies] + list(trace["notes"])
