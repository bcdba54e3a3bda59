"""Wrappers for the functions that take a storage's address and are known not to keep it.

Any other code that takes an address fixes that storage for the rest of its life.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from halomem import _native
from halomem._torch import compat
from halomem._torch.eager import passed_through

_Function = Callable[..., Any]


def reader(function: _Function) -> _Function:
    """For one that saves, copies or compares. A storage keeps its address until it returns, since
    two that had the same one would pass for tied weights."""

    @functools.wraps(function)
    @passed_through
    def reading(*args: Any, **kwargs: Any) -> Any:
        return _native.call_reader(function, args, kwargs)

    return reading


def graph(function: _Function) -> _Function:
    @functools.wraps(function)
    @passed_through
    def running(*args: Any, **kwargs: Any) -> Any:
        return _native.call_graph(function, args, kwargs)

    return running


def writer(function: _Function, only_reads: bytes = b"") -> _Function:
    """For one that launches a kernel, or resizes a storage, past the dispatcher."""

    @functools.wraps(function)
    @passed_through
    def writing(*args: Any, **kwargs: Any) -> Any:
        return _native.call_kernel(function, only_reads, function, args, kwargs)

    return writing


def sharer(share: _Function) -> _Function:
    """Another process can map only device memory, and the address is kept for good."""

    @functools.wraps(share)
    def sharing(storage: Any, *args: Any, **kwargs: Any) -> Any:
        _native.fix_in_fast(storage)
        return share(storage, *args, **kwargs)

    return sharing


def settler(function: _Function) -> _Function:
    """For one after which a deferred tensor could be read unseen, or could not be computed."""

    @functools.wraps(function)
    @passed_through
    def settling(*args: Any, **kwargs: Any) -> Any:
        _native.settle_all()
        return function(*args, **kwargs)

    return settling


def inductor_launcher(run: _Function) -> _Function:
    @functools.wraps(run)
    @passed_through
    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if (only_reads := vars(kernel).get("halomem_only_reads")) is None:
            only_reads = kernel.halomem_only_reads = bytes([False, *compat.only_reads(kernel)])
        return _native.call_kernel(kernel, only_reads, run, (kernel, *args), kwargs)

    return launch


def inductor_cpu_loader(load: Any) -> Any:
    """For the class method that loads a C++ kernel, or in a subclass a whole graph."""

    @functools.wraps(load.__func__)
    def loading(cache: Any, argtypes: Sequence[str], *args: Any, **kwargs: Any) -> Any:
        loaded = load.__func__(cache, argtypes, *args, **kwargs)
        if cache.entry_function != "kernel":
            return loaded
        only_reads = bytes(kind.startswith("const ") for kind in argtypes)
        return functools.cache(lambda: writer(loaded(), only_reads))

    return classmethod(loading)
