"""Naming the source line that a tensor comes from. The Rust side finds it and caches the name."""

import os
from types import CodeType, FrameType

import torch
from halomem._torch.eager import never_compiled

_SKIPPED = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


@never_compiled
def classify(code: CodeType) -> tuple[bool, bool, bool]:
    """Whether `code` is PyTorch's or ours, is a `forward` method, and starts a backward."""
    name = code.co_name
    return code.co_filename.startswith(_SKIPPED), name == "forward", name == "_engine_run_backward"


@never_compiled
def name(frame: FrameType | None, layer: CodeType | None) -> str:
    # Autograd's own threads have no frame of the user's.
    text = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "backward"
    if layer is not None:
        # Before Python 3.11, code doesn't know its class.
        owner = getattr(layer, "co_qualname", "").rpartition(".")[0].removesuffix(".<locals>")
        owner = owner.rpartition("<locals>.")[2].lstrip("_")
        text += f" {owner or os.path.basename(layer.co_filename)}"
    return text.encode(errors="replace").decode()
