"""The report as data: the answer first, then what it rests on."""

import json
from pathlib import Path
from statistics import fmean, median
from typing import Any

from halomem import _native
from halomem._report.units import flag, seconds, size

Data = dict[str, Any]

VERSION = 1
COPIES = ("written_ahead", "written_on_demand", "fetched_ahead", "fetched_on_demand")
SPILLS = ("spilled_new", "spilled_use")
_LATEST_STEPS = 10
# A smaller share of a step's time, or of the memory, is not worth a change.
_NOTICEABLE = 0.03


def build(trace_file: Path | None, stats: Data | None) -> Data:
    """From either or both. Only a running job has `stats`."""
    trace = json.loads(_native.analyse(trace_file)) if trace_file else None
    if trace and stats:
        # That its end is missing is no news while the job runs.
        trace["notes"] = [note for note in trace["notes"] if "did not end in order" not in note]
    verdict, fit = _fit(trace, stats)
    answer = {
        "verdict": verdict,
        "fit": fit,
        "cost": _cost(verdict, trace, stats),
        "changes": _changes(verdict, trace, stats),
    }
    return {
        "halomem_report": VERSION,
        "job": _job(trace, stats),
        "answer": answer,
        "lacks": _lacks(trace, stats),
        "stats": stats,
        "trace": trace,
    }


def total(moves: Data, *causes: str) -> int:
    return sum(moves[cause]["bytes"] for cause in causes if cause in moves)


def budget(trace: Data | None, stats: Data | None) -> int | None:
    if stats:
        return int(stats["fast"]["capacity"])
    return trace["run"]["budget"] if trace and trace["run"] else None


def _job(trace: Data | None, stats: Data | None) -> str:
    if stats:
        return f"{stats['steps']:,} steps under policy {stats['policy']} on {stats['hardware']}"
    if trace and (run := trace["run"]):
        return f"{trace['step_count']:,} steps under policy {run['policy']} on {run['hardware']}"
    return f"{trace['format']}: {trace['objects']:,} objects" if trace else "No job"


def _totals(trace: Data | None, stats: Data | None) -> tuple[int, int, int]:
    """The bytes copied, rebuilt and spilled."""
    if stats:
        return stats["bytes_moved"], stats["bytes_recomputed"], stats["bytes_spilled"]
    moves = trace["moves"] if trace else {}
    return total(moves, *COPIES), total(moves, "rebuilt"), total(moves, *SPILLS)


def _fit(trace: Data | None, stats: Data | None) -> tuple[str, str]:
    limit = budget(trace, stats)
    peak = f" Its tensors took {size(trace['peak_live_bytes'])} at their peak." if trace else ""
    if limit is None:
        return "unknown", f"This trace has no budget to fit in.{peak}"
    if stats and (refused := stats["out_of_memory"]):
        host = size(stats["slow"]["used"]["high_water"])
        return "out_of_memory", (
            f"The job ran out of memory, with a budget of {size(limit)} and up to {host} in host "
            f"memory. Requests refused: {refused:,}.{peak}"
        )
    moved, rebuilt, spilled = _totals(trace, stats)
    is_cut = trace and any("did not end in order" in note for note in trace["notes"])
    fit = (
        "The job had not ended in order when its trace did. Until then it" if is_cut else "The job"
    )
    if spilled:
        return "spilled", f"{fit} ran in {size(limit)}, but only by spilling to host memory.{peak}"
    if moved or rebuilt:
        return "moved", f"{fit} fit in {size(limit)}, by moving or rebuilding tensors.{peak}"
    return "fit", f"{fit} fit in {size(limit)}, and nothing had to move.{peak}"


def _settled(trace: Data | None) -> list[Data]:
    """The latest steps. The early ones are spent on learning the job."""
    steps: list[Data] = trace["steps"] if trace else []
    return steps[len(steps) // 2 :][-_LATEST_STEPS:]


def _stalled_share(steps: list[Data]) -> float:
    time = sum(step["time"] for step in steps)
    return float(sum(step["stall_seconds"] for step in steps) / time) if time else 0.0


def _cost(verdict: str, trace: Data | None, stats: Data | None) -> str:
    if verdict == "unknown":
        return "Not known: the job did not run under halomem."
    moved, rebuilt, spilled = _totals(trace, stats)
    if not (moved or rebuilt or spilled):
        return "No time went on moving or rebuilding tensors."
    if steps := _settled(trace):
        moved, rebuilt, spilled = (
            int(fmean(total(step["moves"], *causes) for step in steps))
            for causes in (COPIES, ("rebuilt",), SPILLS)
        )
        first, last = steps[0]["number"], steps[-1]["number"]
        cost = (
            f"Waits for copies took {_stalled_share(steps):.1%} of "
            f"{f'steps {first} to {last}' if first < last else f'step {last}'}. "
            f"A step took {seconds(median(step['time'] for step in steps))}, and it"
        )
    elif stats:
        cost = f"Waits for copies took {seconds(stats['stalls']['seconds'])} in all. The job"
    else:
        cost = "The job"
    cost += f" copied {size(moved)}, rebuilt {size(rebuilt)} and spilled {size(spilled)}."
    if rebuilt and (forecast := stats and stats["forecast"]):
        cost += (
            f" Rebuilding is predicted to take {seconds(forecast['rebuilding'])} of a step, and"
            f" the job's own work {seconds(forecast['compute'])}."
        )
    elif rebuilt:
        cost += " The time that rebuilding took is not known."
    if spilled:
        cost += " The time that spilling took is not measured."
    return cost


def _changes(verdict: str, trace: Data | None, stats: Data | None) -> list[str]:
    steps, limit = _settled(trace), budget(trace, stats)
    spills = verdict == "spilled" and (
        not steps or any(total(step["moves"], *SPILLS) for step in steps)
    )
    is_slowed = spills or _stalled_share(steps) > _NOTICEABLE
    changes = []
    if verdict == "out_of_memory":
        changes.append("Use a smaller batch, or raise --budget or --host-budget.")
    elif spills:
        worst = max(trace["sites"] if trace else [], key=lambda s: s["bytes_spilled"], default=None)
        is_named = worst and worst["bytes_spilled"] and worst["name"]
        changes.append(
            "Raise --budget or use a smaller batch: what can't move does not fit."
            + (f" Of the named sites, {worst['name']} spilled most." if worst and is_named else "")
        )
    elif is_slowed:
        changes.append("Raise --budget or use a smaller batch: the copies do not keep up.")
    elif verdict != "unknown":
        is_judged = steps or verdict == "fit"
        changes.append("Nothing has to change." if is_judged else "No step was recorded to judge.")

    curve = trace["simulated"] if trace and verdict != "out_of_memory" else None
    free = curve and curve["nearly_free_bytes"]
    # What was measured at this budget outranks what is simulated for it.
    if curve and free and limit and (free > limit or not is_slowed):
        changes.append(
            f"Simulated: --budget {flag(free)} is the smallest that keeps "
            f"{curve['nearly_free_speed']:.0%} of full speed by copying alone, with no spills."
        )
    if trace and (is_slowed or verdict in ("out_of_memory", "unknown")):
        changes += _largest(trace)
    return changes or ["Run the job with `halomem run --report FILE` to see what a budget costs."]


def _largest(trace: Data) -> list[str]:
    """What to shrink, if the job is to need less."""
    kinds, peak = trace["peak_by_kind"], trace["peak_live_bytes"]
    if not kinds:
        return []
    kind, advice = max(kinds, key=kinds.get), []
    remedy = {
        "activation": "Saved activations are {} of the peak, and shrink with the batch.",
        "state": "Optimizer state is {} of the peak; an optimizer with less state would help.",
        "parameter": "Parameters are {} of the peak; a narrower type would help.",
        "gradient": "Gradients are {} of the peak; training fewer parameters would help.",
        "permanent": "Permanent tensors, such as weights and optimizer state, are {} of the peak.",
        "temporary": "Temporary tensors are {} of the peak, and few are idle long enough to move.",
    }[kind]
    if trace["run"]:
        advice.append(remedy.format(f"{kinds[kind] / peak:.0%}"))
    # PyTorch names a native frame's file "??", which is no place to look.
    site = next((site for site in trace["sites"] if site["name"][:2] not in ("", "??")), None)
    if site and site["bytes_at_peak"] > _NOTICEABLE * peak:
        held = size(site["bytes_at_peak"])
        advice.append(f"Look at {site['name']} first: it holds {held} at the peak.")
    return advice


def _lacks(trace: Data | None, stats: Data | None) -> list[str]:
    if trace is None:
        return [
            "Nothing was recorded, so there is no memory over time, heat map, lifetimes, causes of "
            "moves or simulated speed. Use `halomem run --report FILE` or `enable(report=FILE)`."
        ]
    is_ours, steps = trace["run"] is not None, trace["step_count"]
    lacks = {
        f"The trace has only the first {steps:,} steps. The totals and latencies are of all.": (
            stats and stats["steps"] > steps
        ),
        "A trace has no latencies of single copies, and no refused requests. The report of a "
        "running job has both.": is_ours and not stats,
        "The format has no tiers, accesses or moves: every object shows as in fast memory, and no "
        "speed is simulated.": not is_ours,
        "The trace has no times, so time is counted in events.": not trace["has_times"],
        "The trace has no whole step, so all of it is shown.": not steps,
        "No speed is simulated: that takes a whole step that saves tensors, and a replay of it.": (
            is_ours and not trace["simulated"]
        ),
        "Parameters, gradients and optimizer state never had to move, so they show as permanent or "
        "temporary, and the simulation can't move them. With --trace it can.": (
            is_ours and not trace["has_bound_state"]
        ),
        "Some objects have no site and no call stack."
        + is_ours * " With --trace all have one.": any(not site["name"] for site in trace["sites"]),
        "The trace has no predicted lifetimes.": not trace["lifetimes"]["score"],
    }
    return [lack for lack, applies in lacks.items() if applies] + list(trace["notes"])
