"""The figures that a report's sentences go by, whether from the running job or from its trace."""

from statistics import fmean
from typing import Any

Data = dict[str, Any]

COPIES = ("written_ahead", "written_on_demand", "fetched_ahead", "fetched_on_demand")
SPILLS = ("spilled_new", "spilled_use")
_CAUSES = {
    "bytes_moved": COPIES,
    "bytes_recomputed": ("rebuilt",),
    "bytes_tiled": (),
    "bytes_spilled": SPILLS,
    "bytes_across_link": ("used_in_host",),
}
_LATEST_STEPS = 10
SETTLED_STEPS = 5
# Less work in host memory than this share of the budget is not worth a word.
_TRIFLE = 1 / 256


def total(moves: Data, *causes: str) -> int:
    return sum(moves[cause]["bytes"] for cause in causes if cause in moves)


def budget(trace: Data | None, stats: Data | None) -> int | None:
    if stats:
        return int(stats["fast"]["capacity"])
    return trace["run"]["budget"] if trace and trace["run"] else None


def totals(trace: Data | None, stats: Data | None) -> Data:
    """Of the whole job, with the keys of `halomem.stats()`."""
    moves = trace["moves"] if trace else {}
    return stats or {key: total(moves, *causes) for key, causes in _CAUSES.items()}


def in_host(figures: Data) -> int:
    return int(max(figures["bytes_spilled"], figures["bytes_across_link"]))


def recent(trace: Data | None, stats: Data | None) -> Data | None:
    """As `halomem.stats()["recent"]`. From a trace, a crossing has no cause and no cure."""
    if stats or not trace:
        return stats and stats["recent"]
    count = min(trace["step_count"] // 2, _LATEST_STEPS)
    if not count or not trace["run"]:
        return None
    steps = trace["steps"][-count:]
    each = [totals(step, None) for step in steps]
    crossed = sum(in_host(step) > _TRIFLE * trace["run"]["budget"] for step in each)
    sites = sorted(trace["sites"], key=in_host, reverse=True)[:3]
    tensors = [site["name"] for site in sites if site["name"] and in_host(site)]
    in_each = {step["number"]: in_host(totals(step, None)) for step in trace["steps"]}
    is_all_listed = len(in_each) == trace["step_count"]
    if is_all_listed and in_host(totals(trace, None)) > sum(in_each.values()):
        in_each[steps[-1]["number"] + 1] = 1
    return {
        "last_in_host": max(filter(in_each.get, in_each), default=None),
        **{key: int(fmean(step[key] for step in each)) for key in _CAUSES},
        "round": "step",
        "first": steps[0]["number"],
        "last": steps[-1]["number"],
        "is_settled": trace["step_count"] >= SETTLED_STEPS,
        "seconds": fmean(step["time"] for step in steps),
        "stall_seconds": fmean(step["stall_seconds"] for step in steps),
        "rebuild_seconds": None,
        "crossing": {"tensors": tensors} if crossed >= min(count, 2) else None,
    }
