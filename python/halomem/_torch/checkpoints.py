"""Saving through our hooks the tensors that `torch.utils.checkpoint` recomputes.

A reentrant checkpoint does that by itself. A non-reentrant one keeps its tensors in a table, where
they can be copied out but not dropped. That is enough unless one region takes much of the budget.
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
    """Replaces PyTorch's table of the tensors that one backward has recomputed, and packs them."""

    def __init__(self, describe: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.describe, self.gives_descriptions, self.packs = describe, False, False

    @never_compiled
    def keep(self, store: Callable[[Tensor], Tensor], tensor: Tensor) -> Any:
        # Pack only a tensor that requires a gradient, which PyTorch detaches. For any other, the
        # table must hold the script's own object, so that it sees a change of shape.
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
    # A nested tensor's size is symbolic, so leave it out.
    return sum(size for size in sizes if isinstance(size, int))


def through_our_hooks(hooks: Any) -> Any:
    """Subclass the hooks that recompute a region, so that a large region saves through ours."""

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
    """Wrap the check of recomputed shapes so that it compares stored metadata.

    It would otherwise unpack every tensor, and so bring them all back to fast memory.
    """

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
