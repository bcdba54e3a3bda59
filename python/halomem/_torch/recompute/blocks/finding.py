"""Finding a model's repeated blocks, by its structure."""

import sys
from collections import Counter
from collections.abc import Iterator
from types import FrameType

from torch.nn import Module, ModuleDict, ModuleList, Sequential

# Fewer than this, with repeats of their own, are stages and not blocks.
_FEWEST_BLOCKS = 6
_CALL = Module._call_impl.__code__


def outermost_running() -> Module | None:
    frame: FrameType | None = sys._getframe()
    outermost = None
    while frame is not None:
        outermost = frame if frame.f_code is _CALL else outermost
        frame = frame.f_back
    return None if outermost is None else outermost.f_locals["self"]


def repeated_blocks(module: Module) -> Iterator[Module]:
    """The members of a container that share a class with another, and have parts of their own."""
    children = list(module.children())
    is_container = isinstance(module, ModuleList | ModuleDict | Sequential)
    counts = Counter(type(child) for child in children if is_container and _is_composite(child))
    for child in children:
        count = counts[type(child)] if _is_composite(child) else 0
        inner = [] if count >= _FEWEST_BLOCKS else list(repeated_blocks(child))
        yield from inner or ([child] if count > 1 else [])


def _is_composite(module: Module) -> bool:
    return bool(module._modules) and not isinstance(module, ModuleList | ModuleDict)
