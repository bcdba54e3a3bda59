"""Saving through our hooks what one of the script's own checkpoints recomputes.

A reentrant checkpoint does that by itself. The other kind keeps its tensors in a table, where they
can be copied but not dropped. That is enough unless one region takes much of the budget.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

from halomem import _native
from halomem._torch.eager import never_compiled
from torch import Tensor


class _Table(weakref.WeakKeyDictionary[Any, Any]):
    """Stands in for the tensors that one backward has recomputed."""

    def __init__(self, describe: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.describe, self.gives_descriptions, self.packs = describe, False, False

    @never_compiled
    def keep(self, store: Callable[[Tensor], Tensor], tensor: Tensor) -> Any:
        # Of any other, the table has the script's own object, and sees a change of its shape.
        self.packs = tensor.requires_grad
        return _native.pack(store(tensor)) if self.packs else store(tensor)

    @never_compiled
    def __setitem__(self, handle: Any, tensor: Tensor) -> None:
        entry = (self.describe(tensor), _native.pack(tensor)) if self.packs else (None, tensor)
        super().__setitem__(handle, entry)

    @never_compiled
    def __getitem__(self, handle: Any) -> Any:
        description, kept = super().__getitem__(handle)
        return (description or self.describe(kept)) if self.gives_descriptions else _unpack(kept)


@never_compiled
def _unpack(kept: Any) -> Any:
    return _native.unpack_as_it_is(kept) if isinstance(kept, _native.Packed) else kept


def _saved_bytes(frame: Any) -> int:
    known = [it for it in getattr(frame, "x_metadatas", ()) if isinstance(it, dict)]
    sizes = (math.prod(it["shape"]) * it["dtype"].itemsize for it in known)
    # The length of a nested tensor is no number.
    return sum(size for size in sizes if isinstance(size, int))


def through_our_hooks(hooks: Any) -> Any:
    """For the class of the hooks under which a region is recomputed."""

    class Hooks(hooks):  # type: ignore[misc]
        @never_compiled
        def __init__(self, frame_ref: Any, backward: Any) -> None:
            super().__init__(frame_ref, backward)
            frame, keep = frame_ref(), self.pack_hook  # type: ignore[has-type]
            self.is_ours = _native.is_short_of_room_for(_saved_bytes(frame))
            if self.is_ours:
                table = frame.recomputed[backward] = _Table(frame.metadata_fn)
                # The recomputed graph keeps its hooks, and must not keep the table.
                pack = functools.partial(_Table.keep, weakref.proxy(table), keep)
                self.pack_hook, self.unpack_hook = functools.update_wrapper(pack, keep), _unpack

        def __enter__(self) -> None:
            super().__enter__()
            self.was_ours = _native.pack_recomputed(self.is_ours)

        def __exit__(self, *error: object) -> None:
            _native.pack_recomputed(self.was_ours)
            super().__exit__(*error)

    return Hooks


def without_unpacking(check: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """For the check of the recomputed shapes, which would bring every tensor back."""

    @never_compiled
    def check_recomputed_tensors_match(frame: Any, backward: Any) -> None:
        if not isinstance(table := frame.recomputed.get(backward), _Table):
            return check(frame, backward)
        frame.metadata_fn, table.gives_descriptions = lambda description: description, True
        try:
            check(frame, backward)
        finally:
            frame.metadata_fn, table.gives_descriptions = table.describe, False

    return check_recomputed_tensors_match
