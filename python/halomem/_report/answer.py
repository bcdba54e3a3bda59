"""Whether the job fit, what the budget cost, and what should change.

All three go by the job's latest steps. Its loading and its first steps say little about the rest.
"""

from halomem._report import figures
from halomem._report.figures import Data, in_host
from halomem._report.units import flag, seconds, size

# A smaller share of a step's time, or of the memory, is not worth a change.
_NOTICEABLE = 0.03
_WORK = ("bytes_moved", "bytes_recomputed", "bytes_tiled")
_LASTING = ("parameter", "gradient", "state", "permanent")
_REMEDIES = {
    "activation": "Saved activations are {} of the peak, and shrink with the batch.",
    "state": "Optimizer state is {} of the peak; an optimizer with less state would help.",
    "parameter": "Parameters are {} of the peak; a narrower type would help.",
    "gradient": "Gradients are {} of the peak; training fewer parameters would help.",
    "permanent": "Permanent tensors, such as weights and optimizer state, are {} of the peak.",
    "temporary": "Temporary tensors are {} of the peak, and few are idle long enough to move.",
}


def says_cut_short(note: str) -> bool:
    """Whether a trace's note says that it has no end record. Stored reports use these words."""
    return "did not end in order" in note


def give(trace: Data | None, stats: Data | None) -> Data:
    job = _Job(trace, stats)
    verdict, fit = job.fit()
    if job.budget is None:
        cost = "Not known: the job did not run under halomem."
        changes = _largest(trace) or [
            "Run the job with `halomem run --report FILE` to see what a budget costs."
        ]
    else:
        cost, changes = job.cost(), job.changes(verdict)
    return {"verdict": verdict, "fit": fit, "cost": cost, "changes": changes}


def budgets(trace: Data) -> list[str]:
    """Sentences on the budgets at which the forecast speed changes."""
    curve, sentences = trace["simulated"], []
    if free := curve["nearly_free_bytes"]:
        speed = f"{curve['nearly_free_speed']:.0%}"
        sentences.append(f"By the forecast, --budget {flag(free)} keeps {speed} of full speed.")
    fitting = [it["budget_bytes"] for it in curve["points"] if not it["spills"]]
    if curve["is_whole"] and fitting:
        sentences.append(f"Below {size(fitting[-1])} no plan fits, and it may slow down sharply.")
    if floor := curve["floor"]:
        where = f" at {floor['line']}" if floor["line"] else ""
        held = [f"{size(count)} of {name}" for name, count in floor["tensors"]]
        held += [f"{size(floor['fixed_bytes'])} that can't move"] * bool(floor["fixed_bytes"])
        sentences.append(
            f"Below {size(floor['bytes'])} it must spill, since one operator{where} needs that "
            f"much at once{': ' * bool(held)}{'; '.join(held)}."
        )
    return sentences


class _Job:
    def __init__(self, trace: Data | None, stats: Data | None) -> None:
        self.trace, self.stats = trace, stats
        self.budget = figures.budget(trace, stats)
        self.totals, self.recent = figures.totals(trace, stats), figures.recent(trace, stats)
        # A trace alone does not give the card's size, so assume that the budget could be larger.
        self.can_grow = stats is None or stats["budget_can_grow"]
        self.or_raise = ", or raise --budget" if self.can_grow else ""

    def fit(self) -> tuple[str, str]:
        trace, stats, recent = self.trace, self.stats, self.recent
        need = stats["bytes_needed"] if stats else trace and trace["peak_live_bytes"]
        peak = f" Its tensors took {size(need)} at their peak." if need else ""
        if trace and (refusal := trace["refusal"]):
            line = f" at {refusal['line']}" if refusal["line"] else ""
            return "out_of_memory", (
                f"The job ran out of memory on cuda:{trace['device']}, where a request for "
                f"{size(refusal['bytes'])}{line} failed.{peak}"
            )
        if self.budget is None:
            return "unknown", f"This trace has no budget to fit in.{peak}"
        limit = size(self.budget)
        if stats and (refused := stats["out_of_memory"]):
            host = size(stats["slow"]["used"]["high_water"])
            return "out_of_memory", (
                f"The job ran out of memory, with a budget of {limit} and up to {host} in host "
                f"memory. Requests refused: {refused:,}.{peak}"
            )
        is_cut = trace and any(map(says_cut_short, trace["notes"]))
        job = "The job" + " had not ended in order when its trace did. Until then it" * bool(is_cut)
        if recent["crossing"] if recent else in_host(self.totals):
            return "spilled", f"{job} ran in {limit}, but only by working in host memory.{peak}"
        if not (in_host(self.totals) or any(self.totals[key] for key in _WORK)):
            return "fit", f"{job} fit in {limit}, and nothing had to move.{peak}"
        if spilled := in_host(self.totals):
            when = f", {recent['when_in_host']}" if recent and recent["when_in_host"] else ""
            peak += f" It worked on {size(spilled)} in host memory{when}."
        return "moved", f"{job} fit in {limit}, by moving, rebuilding or tiling tensors.{peak}"

    def cost(self) -> str:
        recent = self.recent
        shown = recent or self.totals
        moved, rebuilt = shown["bytes_moved"], shown["bytes_recomputed"]
        if not (moved or rebuilt or in_host(shown)):
            return "No time went on moving or rebuilding tensors" + (
                f" in {_rounds(recent)}." if recent else "."
            )
        work = (
            f"copied {size(moved)}, rebuilt {size(rebuilt)} and worked on {size(in_host(shown))} "
            "in host memory."
        )
        if recent:
            cost = (
                f"In {_rounds(recent)}, each took {seconds(recent['seconds'])}, and {work} "
                f"Waits for copies took {_share(recent, 'stall_seconds'):.1%} of that time."
            )
        else:
            cost = f"The job {work} It was too short to tell its start from the rest."
        if rebuilt and recent and recent["rebuild_seconds"]:
            cost += f" Rebuilding is estimated at {_share(recent, 'rebuild_seconds'):.1%}."
        elif rebuilt:
            cost += " The time that rebuilding took is not known."
        return cost + " The time of the work in host memory is not measured." * bool(in_host(shown))

    def changes(self, verdict: str) -> list[str]:
        recent = self.recent
        lost = _share(recent, "stall_seconds") + _share(recent, "rebuild_seconds") if recent else 0
        if verdict == "out_of_memory":
            limits = "--budget or --host-budget" if self.can_grow else "--host-budget"
            return [f"Use a smaller batch, or raise {limits}.", *_largest(self.trace)]
        if verdict == "fit":
            changes = ["Nothing has to change."]
        elif not recent or not (recent["is_settled"] or recent["crossing"]):
            changes = ["Run at least five steps: the first ones are slow, and tell too little."]
        elif crossing := recent["crossing"]:
            changes = self._cure(crossing)
        elif lost > _NOTICEABLE:
            changes = [self._speed_up(), *_largest(self.trace)]
        elif recent["rebuild_seconds"] is None and recent["bytes_recomputed"]:
            changes = ["Nothing spills, and the copies keep up."]
        else:
            changes = ["Nothing has to change."]
        has_curve = self.trace and self.trace["simulated"]
        return changes + (budgets(self.trace) if self.trace and has_curve else [])

    def _cure(self, crossing: Data) -> list[str]:
        where = f"The tensors come from {'; '.join(crossing['tensors'])}." * bool(
            crossing["tensors"]
        )
        if line := crossing["line"]:
            where += f" {'They' if where else 'The tensors'} are used most at {line}."
        cure = crossing["cure"] or f"Use a smaller batch{self.or_raise}."
        return [it.strip() for it in (f"{crossing['cause']} {cure}", where) if it]

    def _speed_up(self) -> str:
        if self.trace:
            lasting = sum(self.trace["peak_by_kind"].get(kind, 0) for kind in _LASTING)
        else:
            sites = self.stats["sites"] if self.stats else []
            ends = tuple(f"({kind})" for kind in _LASTING)
            lasting = sum(it["bytes_per_pass"] for it in sites if it["name"].endswith(ends))
        if self.budget and lasting > self.budget:
            return (
                "The weights and their state don't fit, so a smaller batch would not help. Do more "
                f"work for each copy, with a larger batch or by accumulating{self.or_raise}."
            )
        return f"To win that time back, use a smaller batch{self.or_raise}."


def _rounds(recent: Data) -> str:
    name, first, last = recent["round"], recent["first"], recent["last"]
    plural = "passes" if name == "pass" else "steps"
    return f"{plural} {first:,} to {last:,}" if first < last else f"{name} {last:,}"


def _share(recent: Data, key: str) -> float:
    return min(float((recent[key] or 0) / recent["seconds"]), 1) if recent["seconds"] else 0


def _largest(trace: Data | None) -> list[str]:
    """What to shrink, if the job is to need less."""
    if not trace or not (kinds := trace["peak_by_kind"]):
        return []
    kind, peak = max(kinds, key=kinds.get), trace["peak_live_bytes"]
    advice = (
        [_REMEDIES[kind].format(f"{kinds[kind] / peak:.0%}")]
        if trace["run"] and kind in _REMEDIES
        else []
    )
    # PyTorch names a native frame's file "??", which is no place to look.
    name, held = (trace["sites"][0][key] for key in ("name", "bytes_at_peak"))
    if name[:2] not in ("", "??") and held > _NOTICEABLE * peak:
        advice.append(f"Look at {name} first: it holds {size(held)} at the peak.")
    return advice
