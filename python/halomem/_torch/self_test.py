"""Checking that the shim sees PyTorch's storages as Python does."""

import weakref

from torch.multiprocessing.reductions import StorageWeakRef

import torch
from halomem import _native
from halomem._native import HalomemError


def run() -> None:
    """Raise unless the shim counts a storage's users correctly.

    A storage that is wrongly taken to be unreachable would be moved while it is in use.
    """
    tensor = torch.empty(3, dtype=torch.int16, device="cpu")

    def expect(case: str, users: int, is_alone: bool) -> None:
        if _native.inspect_storage(tensor) != (tensor.data_ptr(), 6, users, is_alone):
            raise HalomemError(
                f"PyTorch {torch.__version__} is not supported: the self-test failed on {case}"
            )

    expect("a new tensor", 1, True)
    holder: object = tensor.detach()
    expect("two tensors on one storage", 2, False)
    holder = tensor.untyped_storage()
    expect("a storage that Python holds", 1, False)
    holder = weakref.ref(tensor.untyped_storage())
    expect("a storage with a weak reference from Python", 1, False)
    holder = StorageWeakRef(tensor.untyped_storage())
    expect("a storage with a weak reference from C++", 1, False)
    del holder
    expect("a storage that Python has let go of", 1, True)
