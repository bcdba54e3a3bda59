"""All that differs between PyTorch's releases and builds, in Python. For C++, see `releases.h`."""

import functools
import re
from collections.abc import Sequence
from enum import IntEnum
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple

import torch
from halomem._native import HalomemError
from halomem._shim.compiler import Torch


def installed() -> Torch:
    return Torch(Path(torch.__file__).parent, str(torch.__version__), torch.version.git_version)


def gpu_count() -> int:
    """Count the visible GPUs without starting CUDA, which would freeze the set of visible ones."""
    if torch.version.hip is not None:
        raise HalomemError(
            f"PyTorch {torch.__version__} is built for ROCm, and halomem needs NVIDIA's GPUs"
        )
    if not torch.backends.cuda.is_built():
        return 0
    if (count := torch.cuda._device_count_nvml()) >= 0:
        return count
    # NVML is missing, or the GPUs are MIG instances, which PyTorch can't look up there.
    cards = len(glob("/dev/nvidia[0-9]*") or glob("/dev/dxg"))
    named = torch.cuda._parse_visible_devices()
    return len(named) if cards and isinstance(named[0], str) else min(cards, len(named))


def packed_in(saved: Any) -> object:
    """The value that a pack hook returned for a saved tensor. None before PyTorch 2.10."""
    return getattr(saved, "data", None)


@functools.lru_cache(1024)
def runs_in_python(source: str) -> bool:
    """Whether a compiled graph's wrapper is Python. A C++ wrapper bypasses our launchers."""
    return "def call(" in source and "CppWrapperCodeCache" not in source


def tensor_at(address: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor of one element at `address`. It does not own that memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


class Use(IntEnum):
    """What a kernel does to a tensor. `FILLS` means that it overwrites all of the old content."""

    READS, WRITES, FILLS = range(3)


class Kernel(NamedTuple):
    """What is known of an Inductor kernel. The defaults assume the worst, for an unknown one."""

    # A `Use` for each argument. The kernel may write to any arguments beyond these.
    uses: bytes = b""
    is_repeatable: bool = False


def describe_triton(kernel: Any) -> Kernel:
    try:
        if kernel.custom_kernel:
            return Kernel()
        names, changed = kernel.fn.arg_names, kernel.mutated_arg_names
        is_plain = kernel.heuristic_type.name in ("POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION")
        is_plain &= not re.search(r"atomic_\w+\(|device_print", kernel.fn.src)
    except (AttributeError, TypeError):
        return Kernel()
    kinds = {"in_ptr": Use.READS, "out_ptr": Use.FILLS if is_plain else Use.WRITES}
    uses = [kinds.get(it.rstrip("0123456789"), Use.WRITES) for it in names]
    uses = [Use.WRITES if name in changed else use for name, use in zip(names, uses, strict=True)]
    # A kernel with a workspace or semaphores has blocks that cooperate, so it is not repeated.
    return Kernel(
        bytes(uses), is_plain and not any(it.startswith(("ws_ptr", "sem")) for it in names)
    )


def describe_cpp(argtypes: Sequence[str], code: str) -> Kernel:
    uses = [Use.READS if it.startswith("const ") else Use.WRITES for it in argtypes]
    # A kernel with atomics, or no fixed division among threads, may sum in another order each time.
    varies = r"atomic|omp_get_max_threads|schedule\(dynamic|omp parallel\n[\s\S]*\[tid\]"
    return Kernel(bytes(uses), not re.search(varies, code))
