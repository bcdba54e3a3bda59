"""The PyTorch adapter. Hooks report what happens, and the Rust runtime decides."""

import os

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import halomem
from halomem import _native
from halomem._native import HalomemError, Settings
from halomem._torch import bound, fallbacks, graphs, hook_stack, memory_stats, recompute, sites
from halomem._torch.eager import never_compiled


def choose_backend(asked: str) -> str:
    # This count comes from NVML, so it doesn't start CUDA.
    has_gpu = asked != "cpu" and torch.cuda.device_count() > 0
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


def install(backend: str) -> None:
    library = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_python.so")
    _native.load_torch(library, backend == "cuda")
    _self_test()
    if backend == "cuda":
        allocate, free, record_stream = _native.cuda_callbacks()
        allocator = torch._C._cuda_customAllocator(allocate, free)
        allocator.set_record_stream_fn(record_stream)  # type: ignore[attr-defined]
        graphs.install(allocator)
        torch._C._cuda_changeCurrentAllocator(allocator)
        memory_stats.install()
        fallbacks.install()
    else:
        _native.tier_the_cpu()
    _native.name_sites_with(sites)
    hook_stack.install()
    bound.install()
    recompute.install()
    register_optimizer_step_post_hook(_after_optimizer_step)


def configure(settings: Settings) -> None:
    bound.configure(settings)


def _self_test() -> None:
    """Check what the adapter assumes about this build of PyTorch, before any data depends on it."""
    try:
        _native.probe_out_of_memory(lambda: torch.empty(1, device="cpu"))
    except torch.OutOfMemoryError:
        pass
    except RuntimeError:
        _native.throw_plainly()
    else:
        raise HalomemError("this build of PyTorch is not supported: it ignores our allocator")

    tensor = torch.empty(1, device="cpu")
    python_object, weak_list = id(tensor.untyped_storage()), torch.UntypedStorage.__weakrefoffset__
    if not _native.probe_storage(
        tensor, python_object, weak_list, tensor.data_ptr(), tensor.nbytes
    ):
        raise HalomemError("this build of PyTorch is not supported: its storages differ")


@never_compiled
def _after_optimizer_step(*_: object) -> None:
    # An optimizer that steps each parameter during backward does not end the step.
    if not torch.compiler.is_compiling() and torch._C._current_graph_task_id() == -1:
        bound.after_step()
        halomem.step()
