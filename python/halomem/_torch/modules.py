"""Tracking which module is running. Only rules need that, since they match modules by name."""

import threading
import warnings
import weakref
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

import torch
from halomem import _native
from halomem._torch import labels, rules
from halomem._torch.eager import never_compiled, passed_through, under_compile
from torch import Tensor


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[Module] = []


_calls = _Calls()
_names: "weakref.WeakKeyDictionary[Module, str]" = weakref.WeakKeyDictionary()
_roots: "weakref.WeakSet[Module]" = weakref.WeakSet()
_handles: list[RemovableHandle] = []


def follow() -> None:
    if _handles:
        return
    _handles.append(register_module_forward_pre_hook(_before_forward))
    _handles.append(register_module_forward_hook(_after_forward, always_call=True))
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    _native.ask_for_each_saved(_keeps_fast)


def stop_following() -> None:
    while _handles:
        _handles.pop().remove()


@never_compiled
def _keeps_fast() -> bool | None:
    name = _names.get(_calls.stack[-1]) if _calls.stack else None
    return None if name is None else rules.tier_for(name, "activation")


@passed_through
def _before_forward(module: Module, _inputs: Any) -> None:
    if not (torch.compiler.is_compiling() or under_compile()):
        _enter(module)


@never_compiled
def _enter(module: Module) -> None:
    if not _calls.stack and module not in _names:
        rules.check_budget(module.named_parameters())
        _names.update((inner, name) for name, inner in module.named_modules())
        _roots.add(module)
    if not _calls.stack and module in _roots:
        labels.label_model(module)
        for parameter in module.parameters():
            _follow_gradient(parameter)
    _calls.stack.append(module)


@never_compiled
def _after_forward(module: Module, _inputs: Any, _output: Any) -> None:
    if not torch.compiler.is_compiling() and _calls.stack and _calls.stack[-1] is module:
        _calls.stack.pop()


def _follow_gradient(parameter: Tensor) -> None:
    is_trained = parameter.requires_grad and parameter.is_leaf
    if is_trained and rules.tier_for(labels.name_of(parameter), "gradient") is not None:
        hooks = parameter._post_accumulate_grad_hooks or {}
        if _label_gradient not in hooks.values():
            parameter.register_post_accumulate_grad_hook(_label_gradient)


@never_compiled
def _label_gradient(parameter: Tensor) -> None:
    if parameter.grad is not None:
        labels.label(parameter.grad, "gradient", parameter)
