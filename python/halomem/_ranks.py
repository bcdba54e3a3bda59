"""Which of a job's processes this one is, and its share of the machine."""

import functools
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from halomem import _gloo, _native
from halomem._native import HalomemError

# The variables in which torchrun, Open MPI and MPICH give the number of ranks on this machine.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
# Only `srun` sets this. A batch script sees the whole job's counts, although it is one process.
_SLURM_TASKS = "SLURM_STEP_TASKS_PER_NODE"

# Whether the script started this process, which may then be a rank or only a helper process.
is_nested = False
_backend = ""
_joined: tuple[int, int] | None = None
_listeners: list[Callable[[], None]] = []


def install(backend: str) -> None:
    global _backend
    import torch

    _backend = backend
    _native.share_host(_local_size() or 1)
    if torch.distributed.is_available():
        _gloo.install(torch.distributed.distributed_c10d)


def joining(set_default_group: Callable[[Any], None]) -> Callable[[Any], None]:
    from halomem._torch import compat

    @functools.wraps(set_default_group)
    def join(group: Any) -> None:
        if group is not None and group.size() > 1:
            devices = compat.gpu_count() if _backend == "cuda" else os.cpu_count()
            _join(group.rank(), group.size(), _local_size() or min(group.size(), devices or 1))
        set_default_group(group)

    return join


def leaving_room_for_nccl(new_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the creation of a process group so that device memory is left for NCCL.

    Each group's communicator allocates from the driver, at once or at its first collective.
    """

    @functools.wraps(new_group)
    def with_room(size: int, rank: int, ranks: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        if _backend == "cuda" and backend != "gloo" and not _native.is_forked():
            _native.expect_nccl()
        return new_group(size, rank, ranks, backend, *args, **kwargs)

    return with_room


def on_joining(listener: Callable[[], None]) -> None:
    """Call `listener` when this process becomes one rank of several."""
    _listeners.append(listener)


def rank() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if there are several."""
    # A rank's helper processes inherit its environment, so a nested process can't trust that.
    return _joined if _joined is not None or is_nested else _native.launched_rank()


def name() -> str | None:
    if (found := rank()) is not None:
        return f"rank {found[0]} of {found[1]}"
    return f"process {os.getpid()}" if is_nested else None


def file_tag() -> str | None:
    if (found := rank()) is not None:
        return f"rank{found[0]}"
    return f"pid{os.getpid()}" if is_nested else None


def is_bystander() -> bool:
    """Whether this is a child of the script's that is no rank, and has done nothing to report."""
    if not is_nested or _joined is not None:
        return False
    figures = map(_native.stats, _native.open_devices())
    return not any(stats["passes"] or stats["slow"]["used"]["high_water"] for stats in figures)


def _join(index: int, count: int, on_this_machine: int) -> None:
    global _joined
    if _native.is_forked():
        raise HalomemError(
            f"rank {index} was forked, and halomem can't tier a forked process. Start the ranks "
            "with torchrun or the 'spawn' method; in Lightning, with strategy='ddp' or 'ddp_spawn'."
        )
    _joined = index, count
    if not _native.share_host(on_this_machine):
        warnings.warn(
            f"halomem: rank {index} made tensors before it knew of the other ranks, so it keeps "
            f"the whole host budget. Set LOCAL_WORLD_SIZE={on_this_machine} to share it.",
            stacklevel=1,
        )
    for listener in _listeners:
        listener()


def _local_size() -> int | None:
    for variable in _LOCAL_SIZES:
        if value := os.environ.get(variable):
            if not (value.isdecimal() and 0 < int(value) < 1 << 32):
                raise HalomemError(f"{variable} is {value!r}, which is not a number of ranks")
            return int(value)
    return _slurm_tasks_here()


def _slurm_tasks_here() -> int | None:
    """Slurm lists each node's tasks: "4(x2),3" is four on two nodes and three on the last."""
    if not (listed := os.environ.get(_SLURM_TASKS)):
        return None
    node = os.environ.get("SLURM_NODEID", "0")
    remaining = int(node) if node.isdecimal() else -1
    for entry in listed.split(","):
        if remaining < 0 or not (run := re.fullmatch(r"([1-9]\d{0,5})(?:\(x(\d+)\))?", entry)):
            break
        if (remaining := remaining - int(run[2] or 1)) < 0:
            # One task may start all of the node's ranks, so it says nothing of their number.
            return int(run[1]) if int(run[1]) > 1 else None
    raise HalomemError(
        f"{_SLURM_TASKS} is {listed!r}, which has no number of tasks for node {node}"
    )
