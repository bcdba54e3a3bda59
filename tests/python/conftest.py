"""An allocator can be installed only once, so each job runs in a forked process of its own.

This process must therefore never start CUDA or run a PyTorch operator.
"""

import os
import sys

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
# Where torchao is installed, transformers imports it, and that starts CUDA.
sys.modules["torchao"] = None
for name in [name for name in os.environ if name.startswith("HALOMEM_")]:
    del os.environ[name]
# On the CPU, a plan is then the same in every run. See src/backend/repeatable.rs.
os.environ["HALOMEM_REPEATABLE"] = "1"

import fake_cuda
import pytest

if fake_cuda.IS_ON:
    fake_cuda.load()

import torch._dynamo  # Optimizers import it, which would cost each job a second.
from jobs import FakeMachine, Heavy, Machine, Rebuilding

import torch

if fake_cuda.IS_ON:
    torch.cuda._device_count_nvml = lambda: 2


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    return Machine(request.param)


@pytest.fixture
def heavy(machine):
    return Heavy(machine)


@pytest.fixture
def rebuilding(machine):
    return Rebuilding(machine)


@pytest.fixture
def real_times(monkeypatch):
    """Plans that vary with the load, for a test that checks only what every plan must give."""
    monkeypatch.delenv("HALOMEM_REPEATABLE")


@pytest.fixture
def gpu():
    return Machine("cuda")


@pytest.fixture
def card():
    """A GPU for a test that needs no kernel to run. With FAKE_CUDA=1 it is simulated."""
    return FakeMachine() if fake_cuda.IS_ON else Machine("cuda")


@pytest.fixture
def simulated():
    if not fake_cuda.IS_ON:
        pytest.skip("needs simulated GPUs: make test-allocator")
    return FakeMachine()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if fake_cuda.IS_ON:
        items[:] = [item for item in items if {"card", "simulated"} & {*item.fixturenames}]
    for item in items:
        if {"gpu", "card"} & {*item.fixturenames}:
            item.add_marker(pytest.mark.gpu)
        if "simulated" in item.fixturenames:
            item.add_marker(pytest.mark.simulated)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and torch.cuda.device_count() == 0:
        pytest.skip("needs a GPU: make test-gpu")
