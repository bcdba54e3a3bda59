"""Compiling the shim against one build of PyTorch, for a wheel or on the user's machine."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from halomem._native import HalomemError

SOURCE = Path(__file__).with_name("source")
_SHOWN_ERRORS = 5
# Where pip's packages, the toolkit and conda put CUDA's headers.
_IN_PACKAGES = ("nvidia/cu*/include", "triton/backends/nvidia/include")
_IN_PREFIXES = ("include", "targets/x86_64-linux/include")
_CUDA_HEADERS = ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h")


@dataclass(frozen=True)
class Torch:
    """One build of PyTorch."""

    # The package's folder, with `include` and `lib` in it.
    root: Path
    version: str
    commit: str

    @property
    def release(self) -> tuple[int, int]:
        major, minor = re.findall(r"\d+", self.version)[:2]
        return int(major), int(minor)

    @property
    def include(self) -> Path:
        """Conda keeps the headers beside the folder that the libraries really lie in."""
        return (self.root / "lib/libc10.so").resolve().parent.with_name("include")

    def shim_name(self, is_cuda: bool) -> str:
        """The official builds of a release share a shim, whichever CUDA they are for."""
        public = self.version.partition("+")[0]
        sources = [path.read_bytes() for path in sorted(SOURCE.glob("*.[hc]*"))]
        digest = hashlib.sha256(b"\0".join([self.commit.encode(), *sources])).hexdigest()[:16]
        return f"torch-{public}-{'cuda' if is_cuda else 'cpu'}-{digest}.so"


def build(torch: Torch, is_cuda: bool, output: Path, flags: Sequence[str] = ()) -> None:
    """Compile the shim to `output`, or raise one message that says what to install."""
    standard = 20 if torch.release >= (2, 12) else 17
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    headers = [torch.include, *(_cuda_headers() if is_cuda else [])]
    needs = []
    if shutil.which(compiler[0]) is None:
        needs.append(f"a C++{standard} compiler (`apt install g++`, or name one in CXX)")
    if not (headers[0] / "c10/core/Allocator.h").exists():
        needs.append(f"PyTorch's C++ headers, which belong in {headers[0]}")
    if is_cuda and not all(any((it / name).exists() for it in headers) for name in _CUDA_HEADERS):
        needs.append(
            "CUDA's headers (`pip install nvidia-cuda-runtime nvidia-cuda-crt`, or set CUDA_HOME)"
        )
    if needs:
        raise HalomemError(
            f"PyTorch {torch.version} needs a small C++ library compiled for it. "
            f"Install {' and '.join(needs)}."
        )
    command = [
        *compiler,
        *(f"-std=c++{standard}", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-s"),
        *("-fvisibility=hidden", "-DHALOMEM_TORCH={}{:02}".format(*torch.release)),
        *(["-DHALOMEM_CUDA"] if is_cuda else []),
        *(f"-isystem{folder}" for folder in headers),
        *flags,
        *(str(SOURCE / "shim.cpp"), "-o", str(output)),
        # The process has loaded these by the time that it loads the shim.
        *(f"-L{torch.root / 'lib'}", "-Wl,--no-as-needed", "-ltorch_cpu", "-lc10"),
        *(["-lc10_cuda", "-ltorch_cuda"] if is_cuda else []),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise HalomemError(
            f"{compiler[0]} could not compile halomem's C++ library for PyTorch {torch.version}. "
            f"Install a compiler for C++{standard} (GCC 11 or later), or else a newer halomem or a "
            "release of PyTorch from 2.8 to 2.16. It said:\n"
            + "\n".join(errors[:_SHOWN_ERRORS] or [done.stderr])
        )


def _cuda_headers() -> list[Path]:
    prefixes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", sys.prefix]
    folders = [
        *(Path(prefix, part) for prefix in filter(None, prefixes) for part in _IN_PREFIXES),
        *(
            it
            for entry in sys.path
            for part in _IN_PACKAGES
            for it in sorted(Path(entry).glob(part))
        ),
    ]
    return [it for it in folders if any((it / name).exists() for name in _CUDA_HEADERS)]
