"""Keeping our hooks out of `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """Stop Dynamo from compiling a hook, and what it calls, between a compiled model's graphs.

    `torch.compiler.disable` would do that too, but imports the compiler and slows each call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def passed_through(function: _Function) -> _Function:
    """Stop Dynamo from compiling a wrapper, but let it compile what the wrapper calls."""
    strategy = eval_frame._FrameExecStrategy(
        eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@passed_through
def under_compile() -> bool:
    """Whether this runs between the graphs of a compiled function."""
    return eval_frame.get_eval_frame_callback() is not None
