"""The figures that a report's sentences go by, whether from the running job or from its trace."""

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


def total(moves: Data, *causes: str) -> int:
    return sum(moves[cause]["bytes"] for cause in causes if cause in moves)


def budget(trace: Data | None, stats: Data | None) -> int | None:
    if stats:
        return int(stats["fast"]["capacity"])
    return trace["run"]["budget"] if trace and trace["run"] else None


def totals(trace: Data | None, stats: Data | None) -> Data:
    """The whole job's totals, with the keys of `halomem.stats()`."""
    moves = trace["moves"] if trace else {}
    return stats or {key: total(moves, *causes) for key, causes in _CAUSES.items()}


def in_host(figures: Data) -> int:
    return int(max(figures["bytes_spilled"], figures["bytes_across_link"]))


def recent(trace: Data | None, stats: Data | None) -> Data | None:
    source = stats or trace
    return source and source["recent"]
