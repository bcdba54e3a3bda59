"""`halomem plan`: stopping the job after a few steps, and printing what other budgets would do."""

import os
import sys

from halomem import _native, _ranks
from halomem._messages import tell
from halomem._report import live, text

DEFAULT_STEPS = 6

_steps: int | None = None


def begin(steps: int) -> None:
    global _steps
    _steps = steps
    _native.survey()


def is_running() -> bool:
    return _steps is not None


def look(*, has_settled: bool) -> None:
    """Stop the job if enough of it has been seen. Its own exit handlers might save a model."""
    if _steps is None or _ranks.is_bystander():
        return
    steps = max((_native.stats(it)["steps"] for it in _native.open_devices()), default=0)
    if steps >= _steps or (has_settled and not steps):
        is_answered = finish()
        live.finish()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0 if is_answered else 1)


def finish() -> bool:
    """Print the plan. False if there is none."""
    if _steps is None or _ranks.is_bystander():
        return False
    import torch

    if torch.cuda.is_initialized():
        for device in _native.open_devices():
            torch.cuda.synchronize(device)
    if (rank := _ranks.rank()) is not None and rank[0] > 0:
        return True
    reports = [live.report(device, None) for device in _native.open_devices()]
    plans = [text.render_plan(it) for it in reports if it["trace"] and it["trace"]["simulated"]]
    if not plans:
        tell("there is no plan: that takes a job that repeats a step, under the policy halo")
    text.show("\n".join(plans))
    return bool(plans)
