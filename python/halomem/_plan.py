"""`halomem plan`: stopping the job after a few steps, and printing what other budgets would do."""

import gc
import os
import sys
from typing import Any

from halomem import _native, _ranks
from halomem._messages import tell
from halomem._report import live, text

DEFAULT_STEPS = 6
# With gradient accumulation, up to this many passes may belong to one step.
_PASSES_OF_A_STEP = 16

_steps: int | None = None
_has_optimizer = False


def begin(steps: int) -> None:
    global _steps
    _steps = steps
    _native.survey()


def is_running() -> bool:
    return _steps is not None


def look() -> None:
    """Print the plan and exit, if the job has run enough steps.

    The script's exit handlers are skipped, since they might save a model.
    """
    if _steps is None or _ranks.is_bystander():
        return
    if any(_has_seen_enough(_native.stats(it), _steps) for it in _native.open_devices()):
        is_answered = finish()
        live.finish()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0 if is_answered else 1)


def _has_seen_enough(stats: dict[str, Any], steps: int) -> bool:
    global _has_optimizer
    if stats["steps"] or _has_optimizer or not stats["recent"]:
        return bool(stats["steps"] >= steps)
    if stats["recent"]["last"] < max(steps, _PASSES_OF_A_STEP if stats["passes"] else 0):
        return False
    from torch.optim import Optimizer

    # A script that has made an optimizer will train later, so wait for its steps.
    _has_optimizer = any(issubclass(type(it), Optimizer) for it in gc.get_objects())
    return not _has_optimizer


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
