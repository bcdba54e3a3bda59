"""Wrappers for the functions that take a storage's address and are known not to keep it.

Any other code that takes an address fixes that storage for the rest of its life.
"""

import functools
from collections.abc import Callable
from typing import Any

from halomem import _native
from halomem._torch import compat
from halomem._torch.eager import passed_through

_Function = Callable[..., Any]


def reader(function: _Function) -> _Function:
    """Wrap a function that saves, copies or compares storages, and so only reads them.

    Each storage keeps its address until the function returns. Otherwise two could show the same
    address, and be mistaken for tied weights.
    """

    @functools.wraps(function)
    @passed_through
    def reading(*args: Any, **kwargs: Any) -> Any:
        # The function may read through a constant address unobserved, so finish updates first.
        _native.run_postponed()
        return _native.call_reader(function, args, kwargs)

    return reading


def inspector(function: _Function) -> _Function:
    """Wrap a function that checks only some arguments' addresses, without fetching them all."""

    @functools.wraps(function)
    @passed_through
    def inspecting(*args: Any, **kwargs: Any) -> Any:
        return _native.call_reader(functools.partial(function, *args, **kwargs), (), {})

    return inspecting


def reader_for_8_bits(create_optimizer: _Function) -> _Function:
    """Treat `Trainer.create_optimizer` as a reader, but only if the optimizer is an 8-bit one.

    For those, `Trainer` counts an embedding's weights by their addresses. Other optimizers may
    create their state in this call, and tensors created inside a reader are not watched.
    """
    reading = reader(create_optimizer)

    @functools.wraps(create_optimizer)
    def creating(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        counts = "8bit" in str(trainer.args.optim).lower()
        return (reading if counts else create_optimizer)(trainer, *args, **kwargs)

    return creating


def writer(function: _Function) -> _Function:
    """Wrap a function that launches a kernel or resizes a storage, bypassing the dispatcher."""

    @functools.wraps(function)
    @passed_through
    def writing(*args: Any, **kwargs: Any) -> Any:
        return _native.call_kernel(function, b"", function, args, kwargs)

    return writing


def launcher(function: _Function) -> _Function:
    """Wrap one of PyTorch's built-ins that reads its arguments on the GPU without an operator."""

    @functools.wraps(function)
    @passed_through
    def launching(*args: Any, **kwargs: Any) -> Any:
        uses = bytes([compat.Use.READS] * (len(args) + len(kwargs)))
        return _native.call_kernel(function, uses, function, args, kwargs)

    return launching


def sharer(share: _Function) -> _Function:
    """Wrap CUDA IPC sharing so that it first fixes the storage in fast memory.

    The other process can map only device memory, and keeps the address for good.
    """

    @functools.wraps(share)
    def sharing(storage: Any, *args: Any, **kwargs: Any) -> Any:
        _native.fix_in_fast(storage)
        return share(storage, *args, **kwargs)

    return sharing


def slicer(index: _Function) -> _Function:
    """Wrap a storage's indexing so that a slice fixes the storage, since it keeps the address."""

    @functools.wraps(index)
    def indexing(storage: Any, key: Any) -> Any:
        if isinstance(key, slice):
            _native.fix_address(storage)
        return index(storage, key)

    return indexing


def materializer(function: _Function) -> _Function:
    """Wrap a function so that deferred tensors and postponed updates are computed before it runs.

    After such a function, a tensor could be read unobserved, or could no longer be computed.
    """

    @functools.wraps(function)
    @passed_through
    def materializing(*args: Any, **kwargs: Any) -> Any:
        _native.materialize_all()
        return function(*args, **kwargs)

    return materializing


def library_loader(function: _Function) -> _Function:
    """Wrap a function that may load an extension, whose reads and threads halomem can't see."""

    @functools.wraps(function)
    @passed_through
    def loading(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            # A library stays loaded even if its module fails to start.
            _native.note_library()

    return materializer(loading)
