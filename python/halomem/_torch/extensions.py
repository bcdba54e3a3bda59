"""Wrapping the ways into the C++ extensions that get their tensors without pybind11.

Nothing tells which tensors such a *blind* extension uses, so the runtime is told when it runs.
"""

import builtins
import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from halomem import _native
from halomem._torch.eager import passed_through

_Function = Callable[..., Any]
_IMMUTABLE_TYPE = 1 << 8

_covered: weakref.WeakSet[ModuleType] = weakref.WeakSet()
# Its methods can't be wrapped, so nothing tells when they run.
_has_immutable_class = False


def _blind(function: _Function) -> _Function:
    @functools.wraps(function)
    @passed_through
    def calling(*args: Any, **kwargs: Any) -> Any:
        return _native.call_blind(function, args, kwargs)

    return calling


def cover(*modules: object) -> None:
    """Wrap the functions and methods of those that are blind, wherever they have been imported."""
    paths = _native.watch_extensions()
    for module in modules if paths else ():
        if type(module) is ModuleType and vars(module).get("__file__") in paths:
            _cover(module)
    _mind_threads(threading.active_count())


def _cover(module: ModuleType) -> None:
    if module in _covered:
        return
    _covered.add(module)
    wrappers = {}
    for value in [it for it in vars(module).values() if not _is_imported(it, module)]:
        if isinstance(value, type):
            _cover_class(value)
        elif callable(value):
            wrappers[id(value)] = _blind(value)
    for user in [module, *sys.modules.values()]:
        names = vars(user) if type(user) is ModuleType else {}
        names.update({name: wrappers[id(it)] for name, it in names.items() if id(it) in wrappers})


def _is_imported(value: object, module: ModuleType) -> bool:
    """Whether it is another package's. A class that names none passes for a built-in one."""
    home = str(getattr(value, "__module__", None))
    if home == "builtins":
        return vars(builtins).get(getattr(value, "__name__", "")) is value
    return home in sys.modules and home.partition(".")[0] != module.__name__.partition(".")[0]


def _cover_class(owner: type) -> None:
    global _has_immutable_class
    if issubclass(owner, BaseException):
        return
    if owner.__flags__ & _IMMUTABLE_TYPE:
        _has_immutable_class = True
        return
    for name, value in list(vars(owner).items()):
        if isinstance(value, staticmethod | classmethod):
            setattr(owner, name, type(value)(_blind(value.__func__)))
        elif inspect.ismethoddescriptor(value):
            setattr(owner, name, _blind(getattr(owner, name)))


def _mind_threads(count: int) -> None:
    if _has_immutable_class and count > 1:
        _native.assume_blind_calls()


def covering_modules(execute: _Function) -> _Function:
    @functools.wraps(execute)
    @passed_through
    def executing(loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        cover(module)

    return executing


def covering_symbols(find: _Function) -> _Function:
    """For ctypes, in which each library has a class of its own for its functions."""

    @functools.wraps(find)
    def finding(library: Any, name: Any) -> Any:
        kind, file = library._FuncPtr, os.path.basename(library._name or "")
        blind = () if "__call__" in vars(kind) else _native.watch_extensions()
        if file in map(os.path.basename, blind):
            kind.__call__ = _blind(kind.__call__)
        return find(library, name)

    return finding


def counting_threads(start: _Function) -> _Function:
    @functools.wraps(start)
    def starting(thread: threading.Thread) -> None:
        _mind_threads(2)
        start(thread)

    return starting
