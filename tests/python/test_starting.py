"""What halomem needs of a machine, and how it gets the shim for a build of PyTorch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fake_cuda
import halomem
import pytest
from halomem import _ranks, _shim
from halomem._shim.compiler import Torch
from halomem._torch import compat
from jobs import TIMEOUT, finished, in_child

import torch

# No wheel has a shim for this commit, as for a nightly.
ON_ANOTHER_BUILD = """
import halomem, torch
torch.version.git_version = "another"
halomem.enable(backend="cpu", budget="2MiB")
y = x = torch.ones(1 << 16, requires_grad=True)
for _ in range(16):
    y = y.sin()
y.sum().backward()
print(halomem.stats()["bytes_moved"] > 0)
"""


def refusal(prepare, **settings):
    def job():
        prepare()
        with pytest.raises(halomem.HalomemError) as caught:
            halomem.enable(**settings)
        return str(caught.value)

    return in_child(job)


@pytest.mark.parametrize("version", ["1.13.1", "2.7.1+cu126"])
def test_a_pytorch_that_is_too_old(version):
    message = refusal(lambda: setattr(torch, "__version__", type(torch.__version__)(version)))
    assert message.startswith(f"PyTorch {version} is too old")


def test_a_build_for_rocm():
    assert "built for ROCm" in refusal(lambda: setattr(torch.version, "hip", "7.0"))


def test_enable_after_the_first_cuda_allocation(gpu):
    assert "top of the script" in refusal(lambda: torch.ones(1, device=gpu.device))


def test_the_official_builds_of_a_release_share_a_shim_and_no_other_build_does():
    def name(version, commit="abc"):
        return Torch(Path(), version, commit).shim_name(True)

    assert name("2.9.1") == name("2.9.1+cu130") == name("2.9.1+cpu")
    assert (
        len({name("2.9.1"), name("2.9.1", "def"), name("2.9.1a0+abc.nv25.11"), name("2.9.0")}) == 4
    )
    assert Torch(Path(), "2.17.0.dev20270105+cu132", "").release == (2, 17)


def test_ranks_that_start_together_compile_one_shim_once(tmp_path):
    command, env = (
        [sys.executable, "-c", ON_ANOTHER_BUILD],
        {**os.environ, "XDG_CACHE_HOME": tmp_path},
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(command, env=env, **pipes) for _ in range(3)]
    said = [rank.communicate(timeout=TIMEOUT) for rank in ranks]
    assert [out for out, _ in said] == ["True\n"] * 3, said
    assert sum(errors.count("compiling a C++ library") for _, errors in said) == 1
    assert sorted(path.suffix for path in tmp_path.glob("halomem/*/*")) == [".lock", ".so"]
    again = finished(command, env={**env, "CXX": "no-such-compiler"})
    assert again.stdout == "True\n" and "compiling" not in again.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "no-such-compiler"}, "Install a C++"),
        ({"CXX": "c++ -Dnamespace=nonsense"}, "could not compile"),
        ({"XDG_CACHE_HOME": "/proc/none"}, "Set XDG_CACHE_HOME"),
    ],
)
def test_a_shim_that_cannot_be_built_gets_one_message(tmp_path, variables, message):
    def prepare():
        torch.version.git_version = "another"
        os.environ.update({"XDG_CACHE_HOME": str(tmp_path), **variables})

    assert message in refusal(prepare, backend="cpu")
    assert {path.suffix for path in tmp_path.glob("halomem/*/*")} <= {".lock"}


def test_missing_cuda_headers_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(_shim.compiler, "_cuda_headers", list)
    with pytest.raises(halomem.HalomemError, match="Install CUDA's headers"):
        _shim.build(compat.installed(), True, tmp_path / "shim.so")


def test_a_shim_that_misreads_storages_is_refused(tmp_path):
    def prepare():
        os.environ["XDG_CACHE_HOME"] = str(tmp_path)
        source = _shim.compiler.SOURCE = shutil.copytree(_shim.compiler.SOURCE, tmp_path / "source")
        text = (source / "storages.h").read_text()
        (source / "storages.h").write_text(text.replace("has_weak ||", "has_weak &&"))

    assert "self-test failed" in refusal(prepare, backend="cpu")


def with_fake_driver(source, **variables):
    env = {**os.environ, "LD_LIBRARY_PATH": fake_cuda.library().parent, **variables}
    return finished([sys.executable, "-c", f"from halomem import _native\n{source}"], env=env)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FAKE_DRIVER", "12000", "supports CUDA 12.0, and halomem needs 12.1 or later"),
        ("FAKE_CAPABILITY", "6", "Fake GPU has compute capability 6.1, and halomem needs 7.0"),
        ("FAKE_VIRTUAL_MEMORY", "0", "Fake GPU lacks CUDA's virtual memory management"),
    ],
)
def test_a_driver_or_card_that_cannot_work_is_refused_by_name(variable, value, message):
    source = (
        "_native.check_machine(True); _native.Settings().apply('cuda', False); _native.stats(0)"
    )
    assert message in with_fake_driver(source, **{variable: value}).stderr


def test_a_function_that_the_driver_lacks_is_an_error_and_no_panic():
    errors = with_fake_driver("_native.Settings().apply('cuda', False); _native.stats(0)").stderr
    assert "cuDevicePrimaryCtxRetain failed" in errors and "panicked" not in errors


def test_the_toolkits_stub_is_not_taken_for_the_driver(tmp_path):
    stub = 'extern "C" int cuInit() { return 34; }'
    subprocess.run(
        ["c++", "-shared", "-xc++", "-", "-o", tmp_path / "libcuda.so"],
        input=stub.encode(),
        check=True,
    )
    path = f"{tmp_path}:{fake_cuda.library().parent}"
    assert (
        "Fake GPU" in with_fake_driver("print(_native.topology()[0])", LD_LIBRARY_PATH=path).stdout
    )


@pytest.mark.parametrize(("visible", "count"), [("MIG-1a2b", 1), ("MIG-1a2b,MIG-3c4d", 2), ("", 0)])
def test_counting_gpus_never_starts_cuda(monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(compat, "glob", lambda _: ["/dev/nvidia0"])
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", pytest.fail)
    assert compat.gpu_count() == count


@pytest.mark.parametrize(
    ("listed", "node", "share"),
    [("4", "0", 4), ("4(x2),2", "1", 4), ("4(x2),2", "2", 2), ("1(x8)", "3", 1)],
)
def test_the_tasks_of_a_slurm_step_share_their_nodes_host_budget(monkeypatch, listed, node, share):
    step = {"STEP_TASKS_PER_NODE": listed, "NODEID": node, "PROCID": "5", "STEP_NUM_TASKS": "10"}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)

    def job():
        halomem.enable(backend="cpu", host_budget="64MiB")
        return halomem.stats()["slow"]["budget"] >> 20, _ranks.name()

    assert in_child(job) == (64 // share, "rank 5 of 10")


@pytest.mark.parametrize("listed", ["4(x2)", "many", "0"])
def test_a_list_of_tasks_that_makes_no_sense(listed):
    step = {"SLURM_STEP_TASKS_PER_NODE": listed, "SLURM_NODEID": "2"}
    assert f"is {listed!r}" in refusal(lambda: os.environ.update(step), backend="cpu")


def test_the_headers_are_found_where_conda_keeps_them(tmp_path):
    package = tmp_path / "lib/site-packages/torch"
    (package / "lib").mkdir(parents=True)
    (tmp_path / "lib/libc10.so").touch()
    (package / "lib/libc10.so").symlink_to("../../../libc10.so")
    assert Torch(package, "2.13.0", "Unknown").include == tmp_path.resolve() / "include"
