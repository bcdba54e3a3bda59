"""Keeping a job that uses Gloo from hanging as it ends.

Each collective holds a copy of our saved-tensor hooks, so the Gloo worker that destroys it needs
the GIL. DDP destroys its group, and joins the workers, with the GIL held. So the workers must be
idle before a group is destroyed.
"""

import atexit
import functools
import time
from collections.abc import Callable
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Any

_PATIENCE_SECONDS = 2


def install(c10d: Any) -> None:
    @atexit.register
    def if_never_destroyed() -> None:
        if c10d.is_initialized():
            _wait_for_workers()


def once_idle(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def wrapper(*args: Any) -> None:
        _wait_for_workers()
        function(*args)

    return wrapper


def _wait_for_workers() -> None:
    deadline, idle_looks = time.monotonic() + _PATIENCE_SECONDS, 0
    # Check twice, since one check can miss a worker that another worker has just woken.
    while idle_looks < 2 and time.monotonic() < deadline:
        time.sleep(0.001)
        idle_looks = 0 if _is_a_worker_running() else idle_looks + 1


def _is_a_worker_running() -> bool:
    """Whether a Gloo worker is running.

    Reading /proc releases the GIL, so a worker that was waiting for the GIL shows as running too.
    """
    for stat in glob("/proc/self/task/*/stat"):
        with suppress(OSError):
            if b"(pt_gloo_runloop) R" in Path(stat).read_bytes():
                return True
    return False
