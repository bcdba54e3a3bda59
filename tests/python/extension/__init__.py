"""Plain C++ extensions, compiled once for each PyTorch."""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from halomem._torch import compat

import torch


def library(name="plain", *more):
    source, root = Path(__file__).with_name(f"{name}.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = source.parents[3] / "target/extension" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        headers = compat.installed().include
        flags = f"-std=c++20 -O2 -shared -fPIC -Wall -Wextra -Werror -isystem{headers}".split()
        libraries = [f"-L{root}/lib", "-ltorch_cpu", "-lc10", *more]
        subprocess.run(["c++", *flags, source, "-o", partial, *libraries], check=True)
        partial.replace(path)
    return path


def registered(name="registered"):
    torch.ops.load_library(library(name))
    return getattr(torch.ops, name)


def module_library(name):
    return library(name, f"-isystem{sysconfig.get_path('include')}", "-ltorch_python")


def module(name, copy=None):
    """It is loaded from `copy`, if that is given."""
    path = shutil.copy(module_library(name), copy) if copy else module_library(name)
    spec = importlib.util.spec_from_file_location(name, path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def copy_after_allocating(tensor, count):
    """A copy of `tensor`, read through an address older than `count` allocations like it."""
    copy = torch.empty_like(tensor, requires_grad=False)
    tensors = (ctypes.c_void_p(it._cdata) for it in (tensor, copy))
    ctypes.PyDLL(library()).copy_after_allocating(*tensors, count)
    return copy


def address_of(tensor, how="address_of"):
    """As an extension takes it that means to keep it."""
    function = getattr(ctypes.PyDLL(library()), how)
    function.restype = ctypes.c_void_p
    return function(ctypes.c_void_p(tensor._cdata))
