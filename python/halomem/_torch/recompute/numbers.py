"""Noting the number in `x + 1`, which autograd doesn't save since no gradient needs it."""

import functools
from typing import Any

from torch import Tensor

from halomem._torch.eager import never_compiled

KEY = "halomem number"


def watch() -> None:
    for name in ("__add__", "__radd__", "__sub__"):
        setattr(Tensor, name, _noting(getattr(Tensor, name)))


def _noting(operator: Any) -> Any:
    @functools.wraps(operator)
    @never_compiled
    def noting(tensor: Tensor, other: Any) -> Any:
        result = operator(tensor, other)
        is_number = type(other) is float or type(other) is int
        if is_number and type(tensor) is Tensor and type(result) is Tensor:
            node: Any = result.grad_fn
            if node is not None:
                node.metadata[KEY] = other
        return result

    return noting
