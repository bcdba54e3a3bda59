"""Starting halomem in this process, and ending it. PyTorch is imported only when that is due."""

import atexit
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from halomem import _native, _ranks
from halomem._native import HalomemError, Settings
from halomem._report import live

Policy = Callable[[list[dict[str, Any]]], Iterable[float]]


@dataclass
class _Session:
    settings: Settings
    backend: str
    policy: Policy | None


_session: _Session | None = None
# The flags of `halomem run`, which override the arguments of a script's own `enable()`.
flags: dict[str, Any] = {}


def enable(**arguments: Any) -> None:
    global _session
    arguments.update(flags)
    policy = arguments.pop("policy") if callable(arguments.get("policy")) else None
    report = arguments.pop("report", None)
    settings, request = live.prepare(Settings(**arguments), report)
    _check_torch()
    from halomem import _torch

    backend = _torch.choose_backend(settings.backend)
    if _session is None:
        _torch.check_not_too_late(backend)
        _native.check_trace(settings)
        settings.apply(backend, policy is not None)
        _torch.load_shim(backend)
        _ranks.install(backend)
        _ranks.on_joining(live.follow_rank)
        _torch.install(backend)
        atexit.register(_finish)
    elif backend != _session.backend or not settings.apply(backend, policy is not None):
        message = "halomem is already running, so this call of enable() changes nothing"
        warnings.warn(message, stacklevel=3)
        return
    live.begin(request)
    _torch.configure(settings)
    _session = _Session(settings, backend, policy)


def step() -> None:
    if _session is None or _native.is_forked():
        return
    from halomem._torch import hook_stack

    _native.step()
    hook_stack.follow_rest()
    if _session.policy is not None:
        for device in _native.open_devices():
            _native.consult(device, _session.policy)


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
    # The adapter can't even be imported beside an older one.
    if torch.__version__ < "2.8.0.dev0":
        raise HalomemError(
            f"PyTorch {torch.__version__} is too old, and halomem needs 2.8 or later: "
            "`pip install --upgrade torch`"
        )


def _finish() -> None:
    if _session is None or _native.is_forked():
        return
    summary = "".join(_native.finish(device) for device in _native.open_devices())
    if _session.settings.summary and not _ranks.is_bystander():
        kind = "CUDA" if _session.backend == "cuda" else "CPU"
        summary = summary or f"halomem: this process allocated no {kind} tensor\n"
        if name := _ranks.name():
            summary = re.sub("(?m)^halomem:", f"halomem: {name}:", summary)
        sys.stderr.write(summary)
    live.finish()
