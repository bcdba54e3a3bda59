"""Saying which tensors are parameters, gradients and state, and whose. It serves reports and rules.

A tensor moves whether or not it has a label.
"""

import functools
import gc
import re
import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

import torch
from halomem import _native
from halomem._torch import rules
from halomem._torch.eager import never_compiled
from torch import Tensor

# Finding the models scans every Python object, and some jobs keep making new models.
_MOST_SCANS = 16

_scans = 0
# Whether binding has begun. Until then, labels go only to a trace, unless there are rules.
_is_binding = False
# Names by `id(parameter)`. `torch.utils.swap_tensors` refuses a tensor with a weak reference.
_names: dict[int, str] = {}
# For each optimizer, the ids of its state tensors when they were last labelled.
_labelled: "weakref.WeakKeyDictionary[Optimizer, list[int]]" = weakref.WeakKeyDictionary()


def are_wanted() -> bool:
    """Whether tensors should be labelled, which is while binding or tracing.

    Labelling starts over when binding begins, so that a traced job binds like an untraced one.
    """
    global _is_binding, _scans
    if not _is_binding and _native.is_binding():
        _is_binding, _scans = True, 0
        _labelled.clear()
        if not rules.exist():
            _names.clear()
    return _is_binding or _native.is_tracing()


def parts_of(tensor: Tensor) -> Iterator[Tensor]:
    """The dense tensors that hold its content."""
    flatten: Any = getattr(type(tensor), "__tensor_flatten__", None)
    if flatten is not None:
        for name in flatten(tensor)[0]:
            if isinstance(part := getattr(tensor, name), Tensor):
                yield from parts_of(part)
    elif tensor.layout == torch.strided:
        yield tensor


def name_of(parameter: Tensor) -> str:
    return _names.get(id(parameter), "")


def label(tensor: Tensor, kind: str, parameter: Tensor) -> None:
    """Label `tensor`, which is `parameter` itself, its gradient or its optimizer state."""
    name = name_of(parameter)
    keep_fast = rules.tier_for(name, kind)
    for part in parts_of(tensor):
        if _is_binding or rules.exist():
            _native.label(part, kind, _site(name, kind), keep_fast)
        else:
            _native.describe(part, kind, _site(name, kind))


def label_model(root: Module) -> None:
    for name, parameter in Module.named_parameters(root):
        _names[id(parameter)] = name
        label(parameter, "parameter", parameter)


@never_compiled
def label_all_models() -> None:
    """Find every model by scanning Python's objects, and label its parameters.

    With rules this is not needed, since the hooks in `modules` label each model when it is called.
    """
    global _scans
    if rules.exist() or not are_wanted():
        return
    _scans += 1
    modules = [it for it in gc.get_objects() if issubclass(type(it), Module)]
    modules = [it for it in modules if "_modules" in vars(it)]
    children = {id(child) for it in modules for child in it._modules.values()}
    _names.clear()
    for root in modules:
        if id(root) not in children:
            label_model(root)


def before_step(optimizer: Optimizer) -> None:
    _find_names(optimizer)
    for parameter in _parameters(optimizer):
        if parameter.is_leaf and parameter.grad is not None:
            label(parameter.grad, "gradient", parameter)


def after_step(optimizer: Optimizer) -> None:
    _find_names(optimizer)
    parameters = list(_parameters(optimizer))
    state = [(parameter, it) for parameter in parameters for it in _state(optimizer, parameter)]
    is_new, ids = optimizer not in _labelled, [id(tensor) for _, tensor in state]
    if rules.exist() or _labelled.get(optimizer) != ids:
        _labelled[optimizer] = ids
        for parameter, tensor in state:
            label(tensor, "state", parameter)
    if is_new:
        rules.check_budget(
            [(name_of(it), it) for it in parameters], state=[(name_of(p), it) for p, it in state]
        )


def _find_names(optimizer: Optimizer) -> None:
    if any(id(it) not in _names for it in _parameters(optimizer)) and _scans < _MOST_SCANS:
        label_all_models()
        for parameter in _parameters(optimizer):
            _names.setdefault(id(parameter), "")


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in getattr(optimizer, "param_groups", ()):
        yield from (it for it in group["params"] if isinstance(it, Tensor))


def _state(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    state = getattr(optimizer, "state", {}).get(parameter)
    return (
        [it for it in state.values() if isinstance(it, Tensor)] if isinstance(state, dict) else []
    )


@functools.lru_cache(1 << 16)
def _site(name: str, kind: str) -> str:
    site = f"{re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', name)} ({kind})".lstrip()
    return site.encode(errors="replace").decode()
