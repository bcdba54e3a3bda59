"""Carrying `halomem run` on into the Python processes that the job starts.

Launchers start their ranks in many ways, and all of them pass the environment on. So the flags go
in a variable, and a folder on `PYTHONPATH` has a `sitecustomize` that reads it. Where a script
has replaced `PYTHONPATH`, `halomem_run.pth` puts that folder back on the path.
"""

import functools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from halomem import _ranks, _session
from halomem._imports import after_import
from halomem._messages import tell
from halomem._native import HalomemError
from halomem._report import live

_VARIABLE = "HALOMEM_RUN"
_STARTUP = str(Path(__file__).absolute().with_name("_startup"))
# These import PyTorch only to start the ranks, which are the job.
_LAUNCHERS = (
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
)


def is_launcher(script: str) -> bool:
    return os.path.basename(script) in _LAUNCHERS


def pass_on(*, from_launcher: bool) -> None:
    """Have the processes that this one starts run under its flags."""
    began = live.run_began or time.time()
    passed = {"flags": _session.flags, "is_nested": not from_launcher, "began": began}
    os.environ[_VARIABLE] = json.dumps(passed)
    if not _is_on_path():
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, _python_path()]))
    after_import("torch.utils.data.dataloader", _leave_workers_out)


def adopt() -> None:
    """In a new process that `halomem run` has started, take its flags from the environment."""
    if _VARIABLE in os.environ:
        passed = json.loads(os.environ[_VARIABLE])
        _session.flags, _ranks.is_nested = passed["flags"], passed["is_nested"]
        live.run_began = passed["began"]
        # The script or module comes last before its own arguments.
        launches = not _ranks.is_nested and is_launcher(sys.orig_argv[-max(len(sys.argv), 1)])
        pass_on(from_launcher=launches)
        if not launches:
            enable_with_torch()


@functools.cache
def enable_with_torch() -> None:
    # Scripts set variables like OMP_NUM_THREADS before they import PyTorch, so let them import it.
    after_import("torch", _enable)


def _enable(_torch: object) -> None:
    try:
        _session.enable()
    except HalomemError as error:
        # The settings worked for the script. A helper process that it starts may see no GPU, and
        # need none, so that process goes on without halomem.
        if _ranks.is_nested:
            tell(f"process {os.getpid()} runs without a budget: {error}")
        else:
            tell(error)
            sys.exit(2)


def _leave_workers_out(dataloader: Any) -> None:
    """Keep the flags from DataLoader workers, or each spawned one would get a budget of its own.

    Forked workers are never tiered anyway.
    """
    iterator = dataloader._MultiProcessingDataLoaderIter
    start_workers = iterator.__init__

    @functools.wraps(start_workers)
    def without_flags(*args: Any, **kwargs: Any) -> None:
        passed = os.environ.pop(_VARIABLE, None)
        try:
            start_workers(*args, **kwargs)
        finally:
            if passed is not None:
                os.environ[_VARIABLE] = passed

    iterator.__init__ = without_flags


def _python_path() -> str:
    return os.environ.get("PYTHONPATH", "")


def _is_on_path() -> bool:
    return _STARTUP in _python_path().split(os.pathsep)
