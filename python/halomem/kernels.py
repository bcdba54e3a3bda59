"""malloc and free in your own CUDA kernels, within PyTorch's budget. See docs/kernels.md."""

from datetime import timedelta
from typing import Any

import numpy as np

from halomem import _native, _session

__all__ = ["Heap", "header"]

_HANDLE = np.dtype([("words", np.uint64, 8)])


def header() -> str:
    """The text of `halomem.cuh`, to put before a kernel's source."""
    return _native.kernel_header()


class Heap:
    """Memory that GPU threads allocate, on the current device. Call `halomem.enable()` first.

    Its blocks live as long as it does. A `stream` is a `cudaStream_t` as a number, such as
    `torch.cuda.current_stream().cuda_stream`.

    Args:
        reserve: Memory for small blocks that is mapped at once, and that PyTorch can't have
            until `trim`: "1GiB", "10%" of the budget, or a number of bytes.
        timeout: The seconds that a GPU thread waits for the host.
        checked: Whether every free is checked in full.
    """

    def __init__(self, *, reserve: str | int = 0, timeout: float = 30, checked: bool = False):
        device, wait = _session.current_device(), timedelta(seconds=timeout)
        self._heap = _native.KernelHeap(device, str(reserve), wait, checked)

    def handle(self) -> np.ndarray[Any, Any]:
        """The argument for a `halomem::Heap` parameter. Call it for each launch.

        That lets the kernel have the memory that PyTorch has freed so far.
        """
        return np.array(self._heap.handle(), np.uint64).view(_HANDLE)

    def allocate(self, size: int) -> int:
        """The address of a new block, which a GPU thread may free."""
        return self._heap.allocate(size)

    def free(self, address: int, stream: int = 0) -> None:
        """Free a block, whoever allocated it, after the work now queued on `stream`."""
        self._heap.free(address, stream)

    def rebalance(self, stream: int = 0) -> int:
        """Move the hottest pages of large blocks to the device, and return the bytes moved.

        It first waits for `stream` and all other work on the device. It is refused between
        another thread's `handle` and that thread's `check`.
        """
        return self._heap.rebalance(stream)

    def trim(self, stream: int = 0) -> None:
        """Wait for `stream`, and give back every page that holds no block, the reserve too."""
        self._heap.trim(stream)

    def check(self) -> None:
        """Raise `HalomemError` if an allocation or a free has failed in a kernel."""
        self._heap.check()

    def stats(self) -> dict[str, int]:
        """The figures so far, such as `device_bytes` and `host_bytes`."""
        return self._heap.stats()
