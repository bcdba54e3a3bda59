"""The PyTorch adapter. The shim reports what happens, and the Rust runtime decides."""

import atexit
import os

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import halomem
import torch
from halomem import _native, _shim
from halomem._native import HalomemError, Settings
from halomem._torch import compat, hook_stack, labels, modules, patches, rules, self_test, sites
from halomem._torch.eager import never_compiled


def choose_backend(asked: str) -> str:
    has_gpu = asked != "cpu" and compat.gpu_count() > 0
    if asked == "cuda" and not has_gpu:
        raise HalomemError("the backend is 'cuda', but PyTorch sees no GPU; try `halomem topology`")
    return "cuda" if has_gpu else "cpu"


def check_not_too_late(backend: str) -> None:
    if backend == "cuda" and torch.cuda.is_initialized():
        raise HalomemError(
            "enable() was called after CUDA was first used, when PyTorch's allocator can't be "
            "replaced any more. Call it at the top of the script, before other imports (some "
            "start CUDA), or use `halomem run`."
        )


def load_shim(backend: str) -> None:
    """It may refuse, and changes nothing in PyTorch."""
    _native.check_machine(backend == "cuda")
    _shim.load(compat.installed(), backend == "cuda")
    self_test.run()


def install(backend: str) -> None:
    _native.install_allocator()
    _native.name_sites_with(sites)
    hook_stack.install()
    patches.install(backend)
    _native.on_first_period(labels.label_all_models)
    register_optimizer_step_pre_hook(_before_optimizer_step)
    register_optimizer_step_post_hook(_after_optimizer_step)
    if backend == "cpu":
        os.register_at_fork(before=_native.settle_all)
    atexit.register(rules.warn_of_unused)


def configure(settings: Settings) -> None:
    rules.load(settings.rules)
    if rules.exist():
        modules.follow()


@never_compiled
def _before_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _native.is_binding():
        labels.before_step(optimizer)


@never_compiled
def _after_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    if _native.is_binding():
        labels.after_step(optimizer)
    # An optimizer that steps each parameter during backward does not end the step.
    if torch._C._current_graph_task_id() == -1:
        rules.warn_of_unused()
        halomem.step()
