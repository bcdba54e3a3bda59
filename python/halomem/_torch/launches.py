"""Wrappers for Triton, so that each launch of a kernel is watched and recorded like an operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from halomem import _native
from halomem._torch import borrowers
from halomem._torch.eager import passed_through
from torch import Tensor

_Function = Callable[..., Any]
_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN = (int, float, str, type(None))


class _Launch:
    """A kernel launch that can be repeated. It holds no tensor, and no function of the script's."""

    def __init__(self, kernel: Any, values: list[Any]) -> None:
        self.kernel, self.device = kernel, torch.cuda.current_device()
        self.grid: tuple[int, ...] = ()
        self.is_repeatable = False
        self.places = [place for place, it in enumerate(values) if type(it) in _TENSORS]
        self.values = [_without_storage(it) for it in values]

    def with_grid(self, grid: Any, arguments: Any) -> Any:
        grid = grid(arguments) if callable(grid) else grid
        self.grid = (*map(int, grid), 1, 1)[:3]
        return grid

    def first(self, run: _Function, *args: Any, **kwargs: Any) -> Any:
        launched = run(*args, **kwargs)
        self.is_repeatable = launched is self.kernel
        return launched

    def __call__(self, addresses: list[int]) -> None:
        values = list(self.values)
        for place, address in zip(self.places, addresses, strict=True):
            values[place] += address
        with torch.cuda.device(self.device):
            self.kernel[self.grid](*values)


def _without_storage(value: Any) -> Any:
    if type(value) in _TENSORS:
        return value.storage_offset() * value.element_size()
    return value if isinstance(value, _PLAIN) else None


def _values(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
    """The arguments in their order, unless one of them may hold a tensor that can't be seen."""
    rest = function.params[len(args) :]
    values = [*args, *(kwargs.get(it.name, it.default) for it in rest)]
    are_seen = all(
        type(value) in _TENSORS or isinstance(value, _PLAIN) or parameter.is_constexpr
        for parameter, value in zip(function.params, values, strict=False)
    )
    return values if are_seen else None


def _writes(kernel: Any) -> list[bool] | None:
    if "halomem_writes" not in vars(kernel):
        code = getattr(kernel, "asm", {}).get("ttir")
        kernel.halomem_writes = None if code is None else _native.pointers_written_by(code)
    writes: list[bool] | None = kernel.halomem_writes
    return writes


def triton_launcher(run: _Function) -> _Function:
    blind, compiling = borrowers.writer(run), borrowers.reader(run)

    @functools.wraps(run)
    @passed_through
    def launch(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        is_wanted = not warmup and not function.pre_run_hooks and _native.wants_launches()
        if is_wanted and (values := _values(function, args, kwargs)) is not None:
            # Compile first: we must know before the launch which arguments the kernel writes, and
            # that depends on its compile-time constants.
            kernel = compiling(function, *args, grid=grid, warmup=True, **kwargs)
            writes = None if kernel is None else _writes(kernel)
            tensors = [it for it in values if type(it) in _TENSORS]
            if writes is not None and len(writes) == len(tensors):
                again = _Launch(kernel, values)
                kwargs.update(grid=functools.partial(again.with_grid, grid), warmup=False)
                uses = (tensors, writes)
                first = functools.partial(again.first, run, function)
                return _native.call_repeatable(kernel, uses, again, first, args, kwargs)
        return blind(function, *args, grid=grid, warmup=warmup, **kwargs)

    return launch
