"""The PyTorch adapter. The shim reports what happens, and the Rust runtime decides."""

import atexit
import gc
import os
from collections.abc import Callable

import torch
from halomem import _native, _shim
from halomem._native import HalomemError, Settings
from halomem._torch import (
    compat,
    hook_stack,
    labels,
    modules,
    optimizers,
    patches,
    rules,
    self_test,
    sites,
)

_LEAST_WORTH_TELLING = 1 << 16


def choose_backend(asked: str) -> str:
    has_gpu = asked != "cpu" and compat.gpu_count() > 0
    if asked == "cuda" and not has_gpu:
        raise HalomemError("the backend is 'cuda', but PyTorch sees no GPU; try `halomem topology`")
    return "cuda" if has_gpu else "cpu"


def check_not_too_late(backend: str) -> None:
    if backend == "cuda" and torch.cuda.is_initialized():
        raise HalomemError(
            "enable() was called after CUDA was first used, when PyTorch's allocator can't be "
            "replaced any more, so it can cover no tensor. Call it at the top of the script, "
            "before other imports (some start CUDA), or use `halomem run`. In a notebook, restart "
            "the kernel first."
        )


def load_shim(backend: str) -> None:
    """Check the machine, then load and test the shim. A failure leaves PyTorch unchanged."""
    _native.check_machine(backend == "cuda")
    _shim.load(compat.installed(), backend == "cuda")
    self_test.run()


def bytes_alive(backend: str) -> int:
    """The bytes of existing tensors that are large enough to move, but that halomem can't move.

    PyTorch's own allocator made them, before halomem was enabled.
    """
    if backend == "cuda":
        return 0
    tensors = (it for it in gc.get_objects() if issubclass(type(it), torch.Tensor))
    plain = (it for it in tensors if type(it) in (torch.Tensor, torch.nn.Parameter))
    dense = (it for it in plain if it.is_cpu and torch._C._has_storage(it))
    sizes = {it.untyped_storage()._cdata: it.untyped_storage().nbytes() for it in dense}
    return sum(size for size in sizes.values() if size >= _LEAST_WORTH_TELLING)


def install(backend: str, end_step: Callable[[], None]) -> None:
    _native.install_allocator()
    _native.name_sites_with(sites)
    hook_stack.install()
    patches.install_lasting()
    _native.on_first_period(labels.label_all_models)
    attach(backend, end_step)
    if backend == "cpu":
        os.register_at_fork(before=_native.materialize_all)
    atexit.register(rules.warn_of_unused)


def attach(backend: str, end_step: Callable[[], None]) -> None:
    """Install the hooks and patches, which `detach` removes again.

    The allocator is not among them: once it has served tensors, it has to stay.
    """
    hook_stack.follow_rest()
    patches.install(backend)
    optimizers.follow(end_step)


def detach() -> None:
    hook_stack.follow_rest()
    patches.undo()
    modules.stop_following()
    rules.load([])
    optimizers.stop_following()


def configure(settings: Settings) -> None:
    rules.load(settings.rules)
    if rules.exist():
        modules.follow()
