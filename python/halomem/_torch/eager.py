"""Keeping our hooks out of `torch.compile`."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """Stop Dynamo from compiling a hook, and what it calls, between a compiled model's graphs.

    `torch.compiler.disable` would do that too, but imports the compiler and slows each call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def passed_through(function: _Function) -> _Function:
    """Likewise for a wrapper, but what it calls is compiled as it would be without it."""
    strategy = eval_frame._FrameExecStrategy(
        eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def hook_every_module(before: Callable[..., None], after: Callable[..., None]) -> None:
    """Add global forward hooks, which have to keep out of compiled code by themselves."""
    register_module_forward_pre_hook(before)
    register_module_forward_hook(after, always_call=True)
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )


def has_compiled() -> bool:
    """Whether this process has compiled anything."""
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return bool(compiler and compiler.FRAME_COUNTER)


@passed_through
def under_compile() -> bool:
    """Whether this runs between the graphs of a compiled function."""
    return eval_frame.get_eval_frame_callback() is not None
