"""Running PyTorch's updates of lists of parameters on a few at a time.

Such an update is a run of operators, each on whole lists. In pieces, an optimizer's state crosses
the link once and not for each operator, and no temporary is as large as the model.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from halomem import _native
from halomem._torch.eager import never_compiled, passed_through, under_compile
from halomem._torch.labels import parts_of
from torch import Tensor


def in_pieces(update: Callable[..., None]) -> Callable[..., None]:
    """Wrap an update whose positional arguments are lists with one entry for each parameter."""

    @functools.wraps(update)
    @passed_through
    def updating(*lists: Any, **options: Any) -> None:
        is_compiled = torch.compiler.is_compiling() or under_compile()
        pieces = [] if is_compiled or options.get("differentiable") else _pieces(lists)
        if len(pieces) < 2:
            return update(*lists, **options)
        for piece in pieces:
            parts = [it[piece] if isinstance(it, list) else it for it in lists]
            update(*parts, **options)
            # An update may put new state into its lists.
            for whole, part in zip(lists, parts, strict=True):
                if isinstance(whole, list):
                    whole[piece] = part

    return updating


@never_compiled
def _pieces(arguments: tuple[Any, ...]) -> list[slice]:
    has_several = arguments and isinstance(arguments[0], list) and len(arguments[0]) > 1
    if _native.is_resting() or not has_several:
        return []
    # No temporary is larger than the parameters.
    sizes = [sum(part.nbytes for part in parts_of(it)) for it in arguments[0]]
    lists = [it for it in arguments if isinstance(it, list) and it]
    most = _native.piece_size(sum(sizes))
    if most is None or not all(_is_regular(it, arguments[0]) for it in lists):
        return []
    return list(_cut(sizes, most // len(lists)))


def _cut(sizes: list[int], most: int) -> Iterator[slice]:
    start = size = 0
    for index, more in enumerate(sizes):
        if size and size + more > most:
            yield slice(start, index)
            start, size = index, 0
        size += more
    yield slice(start, len(sizes))


def _is_regular(tensors: list[Tensor | None], parameters: list[Tensor]) -> bool:
    """Whether a list is uniform enough to be split without changing the result.

    One irregular tensor sends a whole list down another code path in PyTorch, which may round
    differently or raise an error.
    """
    present = [it for it in tensors if it is not None]
    if len(tensors) != len(parameters) or len(present) not in (0, len(tensors)):
        return False
    is_scalars = all(it.dim() == 0 for it in present)
    return is_scalars or all(map(_is_like, present, parameters))


def _is_like(tensor: Tensor, parameter: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.numel() == 0:
        return False
    if (tensor.dtype, tensor.shape) != (parameter.dtype, parameter.shape):
        return False
    is_last = functools.partial(Tensor.is_contiguous, memory_format=torch.channels_last)
    return any(test(tensor) and test(parameter) for test in (Tensor.is_contiguous, is_last))
