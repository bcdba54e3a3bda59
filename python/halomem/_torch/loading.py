"""Wrappers for the functions with which libraries load a model."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from halomem._torch import borrowers
from halomem._torch.eager import passed_through


def without_warm_up(warm_up: Callable[..., None]) -> Callable[..., None]:
    """Skip a function that allocates and frees the whole model's size to fill PyTorch's cache.

    Under a budget that would evict every tensor, and then pin as much host memory.
    """

    @functools.wraps(warm_up)
    def skipping(*_: Any, **__: Any) -> None:
        pass

    return skipping


def address_check(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an address getter so that it only borrows the address when `torch.load` calls it.

    `torch.load` only checks whether the storage has an address.
    """
    reading = borrowers.reader(function)

    @functools.wraps(function)
    @passed_through
    def getting(storage: Any) -> Any:
        is_loading = sys._getframe(1).f_globals.get("__name__") == "torch.serialization"
        return (reading if is_loading else function)(storage)

    return getting
