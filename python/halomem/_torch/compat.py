"""All that differs between PyTorch's releases and builds, in Python. For C++, see `releases.h`."""

from glob import glob
from pathlib import Path
from typing import Any

import torch
from halomem._native import HalomemError
from halomem._shim.compiler import Torch


def installed() -> Torch:
    return Torch(Path(torch.__file__).parent, str(torch.__version__), torch.version.git_version)


def gpu_count() -> int:
    """The visible GPUs. CUDA's own count would start it, and so fix which those are."""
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
    """What the hooks made of one of a node's saved tensors. Until 2.10 that can't be seen."""
    return getattr(saved, "data", None)


def only_reads(kernel: Any) -> list[bool]:
    """For each argument of a Triton kernel of Inductor's, whether it is surely not written."""
    if getattr(kernel, "custom_kernel", True):
        return []
    try:
        names, written = kernel.fn.arg_names, kernel.mutated_arg_names
    except AttributeError:
        return []
    return [name.startswith("in_ptr") and name not in written for name in names]
