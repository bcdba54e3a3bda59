"""Finding the shim for the PyTorch in this process: one from the wheel, or one compiled here."""

import fcntl
import hashlib
import os
from pathlib import Path

from halomem import _native
from halomem._messages import tell
from halomem._native import HalomemError
from halomem._shim.compiler import Torch, build

PREBUILT = Path(__file__).with_name("prebuilt")


def load(torch: Torch, is_cuda: bool) -> None:
    path = PREBUILT / torch.shim_name(is_cuda)
    # Conda keeps PyTorch's libraries in a shared folder, and the package has only symlinks to them.
    own = [torch.root, *(torch.root / "lib").glob("*.so")]
    _native.load_shim(path if path.exists() else _cached(torch, is_cuda), own)


def _cached(torch: Torch, is_cuda: bool) -> Path:
    # Key the cache by a library's hash, since rebuilding from source keeps the version and commit.
    library = (torch.root / "lib/libc10.so").resolve()
    which_build = hashlib.sha256(library.read_bytes()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "halomem")
    path = cache / which_build / torch.shim_name(is_cuda)
    try:
        if not path.exists():
            _build_once(torch, is_cuda, path)
    except OSError as error:
        raise HalomemError(
            f"can't keep the C++ library for PyTorch {torch.version} in {cache}: "
            f"{error.strerror}. Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return path


def _build_once(torch: Torch, is_cuda: bool, path: Path) -> None:
    """Compile the shim under a file lock, so that one rank compiles and the others wait for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        tell(f"compiling a C++ library for PyTorch {torch.version}, once, into {path.parent}")
        # Machines that share the folder may not share its locks.
        partial = path.with_suffix(f".{os.uname().nodename}.{os.getpid()}")
        try:
            build(torch, is_cuda, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
