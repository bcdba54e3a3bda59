"""Compiles the shims of every release in `releases.txt`, for the wheel.

Of each release's wheel, which has 500 MB or more, it fetches only the 15 MB that a shim needs.
"""

import io
import runpy
import subprocess
import sys
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path
from typing import Any

import tomllib
from halomem import _shim
from halomem._shim.compiler import Torch, build

TOOLS = Path(__file__).absolute().parent
DOWNLOADS = TOOLS.parent / "target/torch"
NEEDED = ("torch/include/", "torch/lib/libc10")
FLAGS = ("-include", str(TOOLS / "manylinux.h"), "-Wall", "-Wextra", "-Werror")


class RemoteFile(io.RawIOBase):
    """A file on a server that answers range requests."""

    def __init__(self, url: str, size: int) -> None:
        self.url, self.size, self.position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        end = min(self.position + len(buffer), self.size)
        if end <= self.position:
            return 0
        headers = {"Range": f"bytes={self.position}-{end - 1}"}
        with urllib.request.urlopen(urllib.request.Request(self.url, headers=headers)) as answer:
            content = answer.read()
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


def find_wheel(version: str) -> RemoteFile:
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-deps"]
    command += ["--format=pylock.toml", "--python-platform=x86_64-manylinux_2_28"]
    lock = subprocess.check_output(command, input=f"torch=={version}", text=True)
    wheel = tomllib.loads(lock)["packages"][0]["wheels"][0]
    return RemoteFile(wheel["url"], wheel["size"])


def fetch(version: str) -> Torch:
    folder, about = DOWNLOADS / version, "torch/version.py"
    large = [folder / f"torch/lib/libtorch_{it}.so" for it in ("cpu", "cuda")]
    if not large[-1].exists():
        with zipfile.ZipFile(io.BufferedReader(find_wheel(version), 1 << 20)) as wheel:
            needed = [name for name in wheel.namelist() if name.startswith((*NEEDED, about))]
            wheel.extractall(folder, needed)
        # They are most of the wheel, and the linker needs only their names.
        for library in large:
            subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", library], check=True)
    return Torch(folder / "torch", version, runpy.run_path(str(folder / about))["git_version"])


def prebuild(version: str) -> list[Path]:
    torch, shims = fetch(version), []
    for is_cuda in (False, True):
        shims.append(shim := _shim.PREBUILT / torch.shim_name(is_cuda))
        if not shim.exists():
            build(torch, is_cuda, shim, FLAGS)
    print(f"PyTorch {version}: {', '.join(shim.name for shim in shims)}", flush=True)
    return shims


def main() -> None:
    _shim.PREBUILT.mkdir(exist_ok=True)
    with ThreadPoolExecutor(cpu_count()) as pool:
        built = pool.map(prebuild, (TOOLS / "releases.txt").read_text().split())
        current = {shim for shims in built for shim in shims}
    for stale in set(_shim.PREBUILT.iterdir()) - current:
        stale.unlink()


if __name__ == "__main__":
    main()
