"""Every function of another package's that halomem replaces."""

import builtins
import fnmatch
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from halomem import _gloo, _native, _ranks
from halomem._imports import after_import
from halomem._torch import (
    borrowers,
    checkpoints,
    compiled,
    hook_stack,
    launches,
    lists,
    loading,
)

_Wrap = Callable[[Any], Any]

# For each wrapper, lines that give a module and then the names to wrap in it. A name that a release
# lacks is skipped. That is safe: addresses are then fixed instead of borrowed, and lists are
# updated whole.
_TABLE: dict[_Wrap, str] = {
    compiled.graph: "torch._inductor.output_code CompiledFxGraph.__call__",
    compiled.triton_launcher: "torch._inductor.runtime.triton_heuristics CachingAutotuner.run",
    compiled.cpu_loader: """
        torch._inductor.codecache CppPythonBindingsCodeCache.load_pybinding_async
    """,
    compiled.allocator: """
        torch _C._dynamo.guards._empty_strided_cuda _C._dynamo.guards._empty_strided_cpu
    """,
    borrowers.inspector: """
        torch._inductor.utils copy_misaligned_inputs
        torch _C._dynamo.guards.copy_if_misaligned _C._dynamo.guards.copy_misaligned
    """,
    launches.triton_launcher: "triton.runtime.jit JITFunction.run",
    borrowers.writer: """
        torch.storage UntypedStorage.resize_ UntypedStorage._share_f*_cpu_
    """,
    borrowers.launcher: """
        torch _C._cuda_jiterator_compile_and_launch_kernel _C._gds_save_storage
        torch _C._cusparselt.mm_search _C._distributed_c10d._hash_tensors
    """,
    borrowers.reader: """
        torch.storage _StorageBase.clone _StorageBase.to _StorageBase.cuda
        torch.storage UntypedStorage._write_file
        torch.serialization _save _legacy_save
        torch _C.PyTorchFileReader.get_storage_from_record
        torch.distributed.checkpoint.state_dict_saver _save_state_dict
        torch.distributed.checkpoint._state_dict_stager StateDictStager._offload_tensor
        torch.distributed._state_dict_utils _create_cpu_state_dict
        torch.distributed.checkpoint.staging _create_cpu_state_dict
        torch.distributed.fsdp._fully_shard._fsdp_param FSDPParam.reset_sharded_param
        safetensors.torch save save_file save_model storage_ptr _find_shared_tensors
        safetensors.torch _remove_duplicate_names
        huggingface_hub.serialization._torch split_torch_state_dict_into_shards storage_ptr
        huggingface_hub.serialization._torch _remove_duplicate_names
        transformers.modeling_utils PreTrainedModel.save_pretrained
        transformers.trainer Trainer._save
        peft.peft_model PeftModel.save_pretrained
        diffusers.models.modeling_utils ModelMixin.save_pretrained
        accelerate.utils.other clean_state_dict_for_safetensors
        accelerate.accelerator Accelerator.save_model
    """,
    loading.address_check: "torch.storage TypedStorage._data_ptr",
    borrowers.reader_for_8_bits: "transformers.trainer Trainer.create_optimizer",
    borrowers.sharer: "torch.storage UntypedStorage._share_cuda_",
    borrowers.slicer: "torch.storage UntypedStorage.__getitem__",
    borrowers.materializer: "torch.cuda.graphs CUDAGraph.capture_begin",
    borrowers.library_loader: """
        importlib.machinery ExtensionFileLoader.create_module
        ctypes CDLL.__init__
    """,
    loading.without_warm_up: """
        transformers.modeling_utils caching_allocator_warmup
        diffusers.models.model_loading_utils _caching_allocator_warmup
        diffusers.models.modeling_utils _caching_allocator_warmup
        diffusers.loaders.single_file_model _caching_allocator_warmup
    """,
    lists.in_pieces: "torch.optim.* _multi_tensor_*",
    checkpoints.through_our_hooks: "torch.utils.checkpoint _recomputation_hook",
    checkpoints.without_unpacking: """
        torch.utils.checkpoint _CheckpointFrame.check_recomputed_tensors_match
    """,
    hook_stack.in_new_threads: "threading Thread._bootstrap_inner",
    hook_stack.off_for_tracing: """
        torch.jit._trace _trace_impl trace_module ONNXTracedModule.forward
        torch.jit trace_module
    """,
    hook_stack.off_for_compiled_autograd: "torch._dynamo.compiled_autograd _enable",
    hook_stack.off_for_torch_func: "torch _C._autograd._saved_tensors_hooks_disable",
    hook_stack.on_after_torch_func: "torch _C._autograd._saved_tensors_hooks_enable",
    # Creating or destroying a group always calls these, however the public functions were imported.
    _ranks.joining: "torch.distributed.distributed_c10d _update_default_pg",
    _ranks.leaving_room_for_nccl: "torch.distributed.distributed_c10d _new_process_group_helper",
    _gloo.once_idle: """
        torch.distributed.distributed_c10d _unregister_process_group _unregister_all_process_groups
    """,
}
# As `_TABLE`, but never undone, since a graph that was saved through our hooks may outlive `undo`.
_LASTING: dict[_Wrap, str] = {
    hook_stack.beneath_hooks_on_one_tensor: "torch _C._autograd.SavedTensor.register_hooks",
    hook_stack.with_the_scripts_own_tensors: """
        torch.autograd.function BackwardCFunction.saved_tensors BackwardCFunction.saved_variables
    """,
}
# The built-ins after which a script could tell a saved tensor from a new one. These last too.
_SINGLING_OUT = [(builtins, "id"), (torch._C.TensorBase, "detach_"), (torch, "detach_")]

# The built-ins that give out an address. On the CPU, `numpy` does too, and `tolist` reads memory.
_BUILTINS = {
    torch._C.TensorBase: "data_ptr const_data_ptr",
    torch._C.StorageBase: "data_ptr",
    torch._C: "_to_dlpack _to_dlpack_versioned",
}
_ONLY_READS_ON_THE_CPU = {"numpy": False, "tolist": True}
# The built-ins that change one of the global settings in `shim/releases.h` and `shim/settings.h`.
_SETTERS = """
    _set_deterministic_* _set_native_aot_* _set_cublas_allow_* _set_cudnn_* _set_mkldnn_*
    _set_onednn_* _set_nnpack_enabled _set_float32_matmul_precision _set_fp32_precision_setter
    _set_blas_preferred_backend _set_sm_carveout_* _cuda_*setCublas*WorkspaceSize
"""

# The functions that undo the patches, oldest first. None while no patch should be made.
_undoing: list[Callable[[], None]] | None = None


def install_lasting() -> None:
    _native.wrap_saved_attributes(list(vars(torch._C._functions).values()))
    for wrap, line in _LASTING.items():
        module, *names = line.split()
        for name in names:
            for owner, found in _find(sys.modules[module], name):
                setattr(owner, found, wrap(inspect.getattr_static(owner, found)))
    for owner, name in _SINGLING_OUT:
        _native.wrap_singling_out(owner, name)
    _native.wrap_cdata(torch._C.TensorBase)
    _native.wrap_class_setter()


def install(backend: str) -> None:
    global _undoing
    _undoing = [_native.unwrap_builtins]
    for owner, line in _BUILTINS.items():
        for name in line.split():
            _native.wrap_builtin(owner, name, False)
    if backend == "cpu":
        for name, only_reads in _ONLY_READS_ON_THE_CPU.items():
            _native.wrap_builtin(torch._C.TensorBase, name, only_reads)
    for pattern in _SETTERS.split():
        for name in fnmatch.filter(vars(torch._C), pattern):
            _native.wrap_setter(torch._C, name)
    for wrap, lines in _TABLE.items():
        for module, *names in map(str.split, lines.strip().splitlines()):
            patch = functools.partial(_patch, names=names, wrap=wrap, undoing=_undoing)
            for name in fnmatch.filter(list(sys.modules), module) or [module]:
                after_import(name, patch)


def undo() -> None:
    """Put back what `install` replaced. Addresses that would be borrowed are then fixed."""
    global _undoing
    while _undoing:
        _undoing.pop()()
    _undoing = None


def _patch(module: Any, names: list[str], wrap: _Wrap, undoing: object) -> None:
    # Skip a stale callback: the module may be imported only after `undo`, or a later `install`.
    if undoing is not _undoing:
        return
    for name in names:
        for owner, found in _find(module, name):
            _replace(owner, found, wrap)


def _find(module: Any, pattern: str) -> list[tuple[Any, str]]:
    """The attributes that a dotted pattern matches, each as its owner and its name."""
    *path, last = pattern.split(".")
    owner = functools.reduce(lambda it, part: getattr(it, part, None), path, module)
    return [(owner, name) for name in fnmatch.filter(dir(owner), last)]


def _replace(owner: Any, name: str, wrap: _Wrap) -> None:
    original = inspect.getattr_static(owner, name)
    if _undoing is None or (wrapper := wrap(original)) is original:
        return
    if name in vars(owner):
        _undoing.append(lambda: setattr(owner, name, original))
    else:
        _undoing.append(lambda: delattr(owner, name))
    setattr(owner, name, wrapper)
