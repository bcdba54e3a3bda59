"""Wrappers for Inductor's graphs, so that each kernel is watched and recorded like an operator."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from halomem import _native
from halomem._torch import compat, rules
from halomem._torch.compat import Kernel, Use
from halomem._torch.eager import never_compiled, passed_through
from torch import Tensor

_Function = Callable[..., Any]


def graph(call: _Function) -> _Function:
    @functools.wraps(call)
    @passed_through
    def running(graph: Any, *args: Any, **kwargs: Any) -> Any:
        is_watched = compat.runs_in_python(getattr(graph, "source_code", ""))
        if not is_watched:
            # A C++ wrapper reads its inputs unobserved, so give each of them memory first.
            _native.call_reader(lambda *_: None, args, {})
        # With rules, saved tensors must not leave while the graph runs: the rules are consulted
        # only when autograd saves them, after it returns.
        code = graph.cache_key if is_watched and not rules.exist() else None
        return _native.call_graph(code, call, (graph, *args), kwargs)

    return running


def allocator(allocate: _Function) -> _Function:
    @passed_through
    def allocating(*args: Any) -> Any:
        return _native.call_allocator(allocate, args)

    return allocating


class _Launch:
    """A kernel launch that can be repeated on new addresses. It holds no tensor."""

    is_repeatable = True

    def __init__(self, launch: _Function, values: Sequence[Any]) -> None:
        self.launch = launch
        self.values = [None if isinstance(it, Tensor) else it for it in values]
        self.tensors = [
            (place, it.device, it.dtype, int(it.storage_offset()) * it.element_size())
            for place, it in enumerate(values)
            if isinstance(it, Tensor)
        ]

    @never_compiled
    def __call__(self, addresses: list[int]) -> None:
        values: list[Any] = list(self.values)
        for (place, device, dtype, offset), address in zip(self.tensors, addresses, strict=True):
            values[place] = compat.tensor_at(address + offset, dtype, device)
        if device.type == "cpu":
            self.launch(*values)
            return
        with torch.cuda.device(device):
            self.launch(*values, stream=torch._C._cuda_getCurrentRawStream(device.index))


def _is_whole(tensor: Tensor) -> bool:
    """Whether the tensor covers every byte of its storage."""
    size = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != size:
            return False
        size *= length
    return _native.storage_size(tensor) == size * tensor.element_size()


@passed_through
def _run(kernel: object, description: Kernel, launch: _Function, args: Any, kwargs: Any) -> Any:
    if not (description.is_repeatable and kwargs.keys() <= {"stream"} and _native.is_recording()):
        return _native.call_kernel(kernel, description.uses, launch, args, kwargs)
    tensors, uses = [], []
    for value, use in zip(args, description.uses, strict=False):
        if isinstance(value, Tensor):
            tensors.append(value)
            uses.append(Use.WRITES if use == Use.FILLS and not _is_whole(value) else use)
    again = _Launch(launch, args)
    return _native.call_repeatable(kernel, (tensors, uses), again, launch, args, kwargs)


def triton_launcher(run: _Function) -> _Function:
    @functools.wraps(run)
    @passed_through
    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if "halomem" not in vars(kernel):
            # Cache the description as a plain tuple, since Inductor's caches pickle the kernel.
            kernel.halomem = tuple(compat.describe_triton(kernel))
        return _run(kernel, Kernel(*kernel.halomem), functools.partial(run, kernel), args, kwargs)

    return launch


def cpu_loader(load: Any) -> Any:
    """Wrap the class method that loads a C++ kernel. Subclasses load whole graphs with it."""

    @functools.wraps(load.__func__)
    def loading(cache: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = load.__func__(cache, *args, **kwargs)
        if cache.entry_function != "kernel":
            return loaded
        types, code, *_ = inspect.signature(load.__func__).bind(cache, *args, **kwargs).args[1:]
        return functools.cache(lambda: _cpu_launcher(loaded(), compat.describe_cpp(types, code)))

    return classmethod(loading)


def _cpu_launcher(kernel: _Function, description: Kernel) -> _Function:
    @passed_through
    def launch(*args: Any, **kwargs: Any) -> Any:
        return _run(kernel, description, kernel, args, kwargs)

    return launch
