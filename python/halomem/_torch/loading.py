"""Wrappers for the functions with which libraries load a model onto a GPU."""

import functools
from collections.abc import Callable
from typing import Any


def without_warm_up(warm_up: Callable[..., None]) -> Callable[..., None]:
    """Skip a function that allocates and frees the whole model's size to fill PyTorch's cache.

    Under a budget that would evict every tensor, and then pin as much host memory.
    """

    @functools.wraps(warm_up)
    def skipping(*_: Any, **__: Any) -> None:
        pass

    return skipping
