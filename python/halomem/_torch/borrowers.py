"""Wrappers for the functions that take a storage's address and are known not to keep it.

Any other code that takes an address fixes that storage for the rest of its life.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from halomem import _native
from halomem._torch.eager import passed_through

_Function = Callable[..., Any]


def reader(function: _Function) -> _Function:
    """For one that saves, copies or compares. A storage keeps its address until it returns, since
    two that had the same one would pass for tied weights."""

    @functools.wraps(function)
    @passed_through
    def reading(*args: Any, **kwargs: Any) -> Any:
        # It may read through a constant address, which nothing reports.
        _native.run_postponed()
        return _native.call_reader(function, args, kwargs)

    return reading


def inspector(function: _Function) -> _Function:
    """For one that looks at the addresses of only some of the tensors that it is given."""

    @functools.wraps(function)
    @passed_through
    def inspecting(*args: Any, **kwargs: Any) -> Any:
        return _native.call_reader(functools.partial(function, *args, **kwargs), (), {})

    return inspecting


def reader_for_loading(function: _Function) -> _Function:
    """For a getter of the address, which `torch.load` calls only to see whether there is one."""
    reading = reader(function)

    @functools.wraps(function)
    @passed_through
    def getting(storage: Any) -> Any:
        is_loading = sys._getframe(1).f_globals.get("__name__") == "torch.serialization"
        return (reading if is_loading else function)(storage)

    return getting


def reader_for_8_bits(create_optimizer: _Function) -> _Function:
    """`Trainer` counts an embedding's weights by their addresses, for an optimizer of 8 bits. Other
    kinds may make their state at once, and what a reader makes is not watched."""
    reading = reader(create_optimizer)

    @functools.wraps(create_optimizer)
    def creating(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        counts = "8bit" in str(trainer.args.optim).lower()
        return (reading if counts else create_optimizer)(trainer, *args, **kwargs)

    return creating


def writer(function: _Function) -> _Function:
    """For one that launches a kernel, or resizes a storage, past the dispatcher."""

    @functools.wraps(function)
    @passed_through
    def writing(*args: Any, **kwargs: Any) -> Any:
        return _native.call_kernel(function, b"", function, args, kwargs)

    return writing


def sharer(share: _Function) -> _Function:
    """Another process can map only device memory, and the address is kept for good."""

    @functools.wraps(share)
    def sharing(storage: Any, *args: Any, **kwargs: Any) -> Any:
        _native.fix_in_fast(storage)
        return share(storage, *args, **kwargs)

    return sharing


def materializer(function: _Function) -> _Function:
    """For one after which a deferred or stale tensor could be read unseen, or not be computed."""

    @functools.wraps(function)
    @passed_through
    def materializing(*args: Any, **kwargs: Any) -> Any:
        _native.materialize_all()
        return function(*args, **kwargs)

    return materializing
