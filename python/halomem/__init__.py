"""Train a PyTorch model that is too big for the GPU, unchanged."""

from os import PathLike
from typing import Any

from halomem import _native, _session
from halomem._native import HalomemError
from halomem._report import live as _live

__all__ = ["HalomemError", "disable", "enable", "report", "stats", "step"]


def enable(
    budget: str | int | None = None,
    *,
    policy: str | _session.Policy | None = None,
    config: str | PathLike[str] | None = None,
    host_budget: str | int | None = None,
    backend: str | None = None,
    trace: str | PathLike[str] | None = None,
    model: str | PathLike[str] | None = None,
    report: str | PathLike[str] | None = None,
) -> None:
    """Make halomem PyTorch's allocator. Call it before the first use of CUDA.

    Once tensors have been made, a further call changes the budget and nothing else.

    Args:
        budget: The most fast memory to use: "24GiB", "80%" or a number of bytes.
            By default, what is free.
        policy: A policy's name ("halo" by default), or a function that scores idle gaps.
            See docs/policies.md.
        config: A TOML file. The other arguments and the environment override it.
        host_budget: The most host memory to use. By default, what is available.
        backend: "cuda", "cpu", or "auto" for CUDA if there is a GPU.
        trace: A file to record a trace to. See docs/traces.md.
        model: A model of lifetimes from `halomem train`. See docs/pools.md.
        report: A file to write a report to when the job ends. See docs/reports.md.

    Raises:
        HalomemError: A setting is wrong, it is too late, or this PyTorch is not supported.
    """
    _session.enable(
        config=config,
        budget=None if budget is None else str(budget),
        host_budget=None if host_budget is None else str(host_budget),
        policy=policy,
        backend=backend,
        trace=trace,
        model=model,
        report=report,
    )


def disable() -> None:
    """Lift the budget, bring every tensor back, and undo halomem's patches of PyTorch.

    Raises:
        HalomemError: The tensors that are alive don't fit. Nothing has changed then.
    """
    _session.disable()


def stats() -> dict[str, Any]:
    """The figures so far for the current device, such as `bytes_moved` and `bytes_spilled`."""
    return _native.stats(_session.current_device())


def report(path: str | PathLike[str] | None = None) -> dict[str, Any]:
    """The report so far for the current device, as data that a notebook shows as a page.

    See docs/reports.md.

    Args:
        path: A file to write it to as well. Its suffix picks the format: .html, .txt, .json,
            or .perfetto for a timeline.

    Raises:
        HalomemError: halomem is not enabled, or the file can't be written.
    """
    return _live.report(_session.current_device(), path)


def step() -> None:
    """Mark the end of a step in a loop with no `torch.optim` optimizer. It is only a hint."""
    _session.step()
