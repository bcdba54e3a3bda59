"""Keeping our saved-tensor hooks at the bottom of each thread's stack of hooks.

Only the innermost pair runs, so a user's own hooks and checkpointing take precedence over ours.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from halomem import _native
from halomem._torch import compat
from halomem._torch.eager import never_compiled

_autograd: Any = torch._C._autograd
_thread = threading.local()
_Function = Callable[..., None]
_are_off = False


def install() -> None:
    _push()
    _native.adopt_hooks()
    _native.watch_deaths()
    _native.on_waking(follow_rest)


@never_compiled
def follow_rest() -> None:
    """Take this thread's hooks off while the runtime rests, and put them back afterwards."""
    if _native.is_resting():
        _pop()
    elif _autograd._saved_tensors_hooks_is_enabled() and not _has_hooks():
        _push()


def _has_hooks() -> bool:
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def _is_innermost() -> bool:
    top = _autograd._top_saved_tensors_default_hooks(True)
    return top is not None and top[0] is _native.pack


def _push() -> None:
    if not _are_off:
        _autograd._push_saved_tensors_default_hooks(_native.pack, _native.unpack)


def _pop() -> bool:
    if not _is_innermost():
        return False
    _autograd._pop_saved_tensors_default_hooks()
    return True


def in_new_threads(bootstrap: _Function) -> _Function:
    def with_hooks(thread: threading.Thread) -> None:
        _push()
        try:
            bootstrap(thread)
        finally:
            _pop()

    return with_hooks


def off_for_tracing(trace: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript's tracer knows tensors by their identity, which hooks change."""

    @functools.wraps(trace)
    def tracing(*args: Any, **kwargs: Any) -> Any:
        was_on = _pop()
        try:
            return trace(*args, **kwargs)
        finally:
            if was_on and not _has_hooks():
                _push()

    return tracing


def off_for_compiled_autograd(enable: Callable[..., Any]) -> Callable[..., Any]:
    """Turn our hooks off for good once compiled autograd is enabled.

    It identifies tensors by their Python objects, which hooks change. Saved tensors can still move,
    like any other tensor.
    """

    @functools.wraps(enable)
    @never_compiled
    def enabling(*args: Any, **kwargs: Any) -> Any:
        global _are_off
        _are_off = True
        _pop()
        return enable(*args, **kwargs)

    return enabling


def off_for_torch_func(disable: _Function) -> _Function:
    """`torch.func.grad` disables hooks while it runs, which raises if any are in place."""

    @never_compiled
    def _saved_tensors_hooks_disable(*args: Any, **kwargs: Any) -> None:
        if _pop():
            _thread.popped = True
        disable(*args, **kwargs)

    return _named_as_pytorchs(_saved_tensors_hooks_disable)


def on_after_torch_func(enable: _Function) -> _Function:
    @never_compiled
    def _saved_tensors_hooks_enable() -> None:
        enable()
        if vars(_thread).pop("popped", False):
            _push()

    return _named_as_pytorchs(_saved_tensors_hooks_enable)


def _named_as_pytorchs(function: _Function) -> _Function:
    """Give a replacement the name of PyTorch's function, since compiled graphs call it by name."""
    function.__module__, function.__qualname__ = _autograd.__name__, function.__name__
    return function


def beneath_hooks_on_one_tensor(register: _Function) -> _Function:
    """Wrap `SavedTensor.register_hooks` so that it works on a tensor that our hooks have packed.

    PyTorch allows only one pair of hooks for each saved tensor, so ours call the script's.
    """

    def register_hooks(saved: Any, pack_hook: Any, unpack_hook: Any) -> None:
        packed = compat.packed_in(saved)
        if not (isinstance(packed, _native.Packed) and packed.repack(pack_hook, unpack_hook)):
            register(saved, pack_hook, unpack_hook)

    return register_hooks


def with_the_scripts_own_tensors(saved_tensors: Any) -> property:
    return property(functools.partial(_native.saved_tensors, saved_tensors.__get__))
