"""Running a recipe to rebuild a saved tensor: once on trial, and then in place of keeping it."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from halomem import _native
from halomem._native import Recipe
from halomem._torch.eager import never_compiled
from halomem._torch.recompute import storages

T = TypeVar("T")
# Compared at a time, so that a trial needs little memory beyond its result.
_WORDS_AT_ONCE = 1 << 24


@never_compiled
def restore(recipe: Recipe) -> None:
    _restore_inputs(recipe)
    _aside(recipe, _rebuild, is_trial=False)


@never_compiled
def try_out(recipe: Recipe, original: Tensor) -> None:
    """Time the recipe, and see whether it gives the bits that were saved."""

    def timed(_: Recipe) -> tuple[Tensor, float]:
        inputs = recipe.borrow()
        stop = _stopwatch(original.device)
        return recipe.run(inputs), stop()

    cost = None
    try:
        _restore_inputs(recipe)
        (rebuilt, seconds), peak = _aside(recipe, timed, is_trial=True)
        if _has_layout(recipe, rebuilt, original):
            is_equal, _ = _aside(recipe, lambda _: _equal(rebuilt, original), is_trial=True)
            cost = (seconds, peak) if is_equal else None
    except (RuntimeError, TypeError, ValueError, IndexError, ArithmeticError):
        pass  # The rule does not fit this call, or memory is too short to find out.
    recipe.tried(cost)


def withdraw_all() -> None:
    """Rebuild what has been dropped, and drop no more, because an input may be about to change."""
    # All first, or making room for one could drop another.
    for recipe in [recipe for recipe in _native.recipes() if not recipe.withdraw()]:
        if not recipe.withdraw():
            restore(recipe)


def _restore_inputs(recipe: Recipe) -> None:
    # A chain may be longer than Python lets calls nest.
    stack = [recipe]
    while stack:
        if (missing := stack[-1].missing_input()) is not None:
            stack.append(missing)
        elif (ready := stack.pop()) is not recipe:
            _aside(ready, _rebuild, is_trial=False)


def _rebuild(recipe: Recipe) -> None:
    rebuilt = recipe.run(recipe.borrow())
    sizes, strides, _ = recipe.geometry
    if list(rebuilt.stride()) != strides:
        # They may differ at a size that was not on trial, such as a batch of one.
        rebuilt = rebuilt.new_empty_strided(sizes, strides).copy_(rebuilt)
    recipe.adopt(rebuilt)


def _has_layout(recipe: Recipe, rebuilt: Tensor, original: Tensor) -> bool:
    is_alone = rebuilt.untyped_storage().nbytes() == rebuilt.nbytes
    is_new = not recipe.involves(storages.id_of(rebuilt))
    geometry = list(rebuilt.shape), list(rebuilt.stride()), rebuilt.storage_offset()
    return is_alone and is_new and geometry == recipe.geometry and rebuilt.dtype == original.dtype


def _equal(rebuilt: Tensor, original: Tensor) -> bool:
    """Whole storages, by their bits, since NaN differs from itself and zero has two signs."""
    word = torch.int32 if rebuilt.nbytes % 4 == 0 else torch.uint8
    flat = (t.as_strided((rebuilt.numel(),), (1,), 0).view(word) for t in (rebuilt, original))
    pieces = zip(*(words.split(_WORDS_AT_ONCE) for words in flat), strict=True)
    return all(torch.equal(ours, theirs) for ours, theirs in pieces)


def _aside(recipe: Recipe, work: Callable[[Recipe], T], *, is_trial: bool) -> tuple[T, int]:
    """Run `work` unseen by autograd, autocast and the policy. Add its peak of memory."""
    records = torch.is_grad_enabled()
    recipe.begin(is_trial)
    try:
        torch._C._set_grad_enabled(False)
        with torch._C._DisableAutocast():
            result = work(recipe)
    finally:
        torch._C._set_grad_enabled(records)
        peak = recipe.end()
    return result, peak


def _stopwatch(device: torch.device) -> Callable[[], float]:
    if device.type != "cuda":
        began = time.perf_counter()
        return lambda: time.perf_counter() - began
    start, end = torch.Event(device, enable_timing=True), torch.Event(device, enable_timing=True)
    start.record()

    def stop() -> float:
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return stop
