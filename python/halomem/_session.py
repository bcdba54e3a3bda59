"""Starting and ending halomem in this process. PyTorch is imported only once it is needed."""

import atexit
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from halomem import _native, _notices, _plan, _ranks
from halomem._native import HalomemError, Settings
from halomem._report import live
from halomem._report.units import size

Policy = Callable[[list[dict[str, Any]]], Iterable[float]]


@dataclass
class _Session:
    settings: Settings
    backend: str
    policy: Policy | None
    # What `enable()` was called with.
    arguments: dict[str, Any]
    is_on: bool = True


_session: _Session | None = None
# The flags of `halomem run`, which override the arguments of a script's own `enable()`.
flags: dict[str, Any] = {}


def enable(**arguments: Any) -> None:
    global _session
    arguments.update(flags)
    given = {name: value for name, value in arguments.items() if value is not None}
    if arguments.pop("quiet", False):
        _notices.logger.setLevel(logging.ERROR)
    policy = arguments.pop("policy") if callable(arguments.get("policy")) else None
    report, plan_steps = arguments.pop("report", None), arguments.pop("plan", None)
    settings, request = live.prepare(Settings(**arguments), report, is_for_plan=bool(plan_steps))
    _check_torch()
    from halomem import _torch

    backend = _torch.choose_backend(settings.backend)
    if _session is None:
        _torch.check_not_too_late(backend)
        _native.check_trace(settings)
        settings.apply(backend, policy is not None)
        _start(backend, plan_steps)
    elif backend != _session.backend or not settings.apply(backend, policy is not None):
        _enable_again(_session, settings, given)
        return
    elif not _session.is_on:
        _resume(settings, backend)
    _notices.start_over(has_budget=settings.has_budget(backend))
    live.begin(request)
    _torch.configure(settings)
    _session = _Session(settings, backend, policy, given)
    _follow_rank()


def _start(backend: str, plan_steps: int | None) -> None:
    from halomem import _torch
    from halomem._torch.eager import never_compiled

    _torch.load_shim(backend)
    if plan_steps:
        _plan.begin(plan_steps)
    _ranks.install(backend)
    _ranks.on_joining(live.follow_rank)
    _ranks.on_joining(_follow_rank)
    _native.on_notice(never_compiled(_take_notices))
    _tell_of_uncovered(_torch.bytes_alive(backend))
    _torch.install(backend, step)
    atexit.register(_finish)


def _enable_again(session: _Session, settings: Settings, given: dict[str, Any]) -> None:
    """A runtime that has started can change only its budget."""
    from halomem import _torch

    ignored = [it for it in given if it != "budget" and given[it] != session.arguments.get(it)]
    if ignored:
        message = f"halomem is already running, so enable() can't change {', '.join(ignored)}"
        warnings.warn(message + "; only the budget can change", stacklevel=4)
    has_budget = settings.has_budget(session.backend)
    if not session.is_on:
        _resume(settings, session.backend)
        _torch.configure(session.settings)
    elif has_budget and given.get("budget", object()) != session.arguments.get("budget"):
        _tell_of_uncovered(settings.change_budget(session.backend))
    else:
        return
    session.is_on, session.arguments["budget"] = True, given.get("budget")
    _notices.start_over(has_budget=has_budget)
    _notices.flush()


def _resume(settings: Settings, backend: str) -> None:
    from halomem import _torch

    _tell_of_uncovered(settings.change_budget(backend))
    _torch.attach(backend, step)


def _tell_of_uncovered(count: int) -> None:
    if count:
        _notices.logger.warning(
            "%s of tensors can't move, since they were made while halomem was not watching, or "
            "their addresses were taken. Copies that you make from now on can.",
            size(count),
        )


def disable() -> None:
    if _session is None or not _session.is_on or _native.is_forked():
        return
    from halomem import _torch

    _native.materialize_all()
    _native.lift_budget()
    _torch.detach()
    _session.is_on = False


def step() -> None:
    if _session is None or not _session.is_on or _native.is_forked():
        return
    from halomem._torch import hook_stack

    _native.step()
    hook_stack.follow_rest()
    if _session.policy is not None:
        for device in _native.open_devices():
            _native.consult(device, _session.policy)
    # Notices are normally logged by the main thread, but that may be blocked waiting for this one.
    _take_notices()


def _take_notices() -> None:
    if not _native.is_forked():
        _notices.flush(tells_settled=not _plan.is_running())
        _plan.look()


def _heading() -> str | None:
    """What the summary begins with, if this process prints one."""
    is_quiet = _session is None or not _session.settings.summary or flags.get("quiet")
    if is_quiet or _ranks.is_bystander() or _plan.is_running():
        return None
    return f"halomem: {name}:" if (name := _ranks.name()) else "halomem:"


def _follow_rank() -> None:
    _native.summarise_on_sigterm(_heading())


def current_device() -> int:
    if _session is None:
        raise HalomemError("halomem is not enabled: call halomem.enable(), or use `halomem run`")
    import torch

    return torch.cuda.current_device() if _session.backend == "cuda" else 0


def _check_torch() -> None:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise HalomemError("halomem needs PyTorch: install it with `pip install torch`") from error
    # Check this first, since importing `halomem._torch` fails with an older PyTorch.
    if torch.__version__ < "2.8.0.dev0":
        raise HalomemError(
            f"PyTorch {torch.__version__} is too old, and halomem needs 2.8 or later: "
            "`pip install --upgrade torch`"
        )


def _finish() -> None:
    if _session is None or _native.is_forked():
        return
    _notices.flush(tells_settled=not _plan.is_running())
    summary = "".join(_native.finish(device) for device in _native.open_devices())
    if heading := _heading():
        kind = "CUDA" if _session.backend == "cuda" else "CPU"
        summary = summary or f"halomem: this process allocated no {kind} tensor\n"
        _native.summarise_on_sigterm(None)
        sys.stderr.write(re.sub("(?m)^halomem:", heading, summary))
    _plan.finish()
    live.finish()
