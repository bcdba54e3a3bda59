"""Finding a model's repeated blocks, by its structure."""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator

from torch.nn import Module, ModuleDict, ModuleList, Sequential

# Fewer than this, with repeats of their own, are stages and not blocks.
_FEWEST_BLOCKS = 6
_CALL = Module._call_impl.__code__


def running_modules() -> list[Module]:
    """Those that this thread is in, the outermost last."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame.f_locals["self"] for frame in frames if frame.f_code is _CALL]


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
