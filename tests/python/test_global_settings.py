"""An extension on another thread never sees the earlier settings under which a tensor was made."""

import ctypes
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import extension
import halomem
import pytest
import torch.nn.functional as F
from halomem import _native
from jobs import REBUILDING, WIDTH, digest, growth, in_use

import torch

pytestmark = pytest.mark.quick


def load(name):
    return ctypes.CDLL(extension.library(name))


def forward(machine, operator=lambda x: x + torch.empty_like(x).nan_to_num(0.5)):
    """A function for its backward. `empty_like` is filled only under determinism."""
    x = first = machine.batch().requires_grad_()
    for _ in range(24):
        x = operator(x).cos().cos()
    return lambda: digest(torch.autograd.grad(x.sum(), first))


def beside_a_reader(work):
    reading = load("reading")
    reading.ever_sees_determinism.restype = ctypes.c_bool
    with ThreadPoolExecutor() as pool:
        has_seen = pool.submit(reading.ever_sees_determinism)
        try:
            result = work()
        finally:
            reading.stop()
    assert not has_seen.result()
    return result


def like_stock(machine, job):
    stats = machine.like_stock(job, budget=24 * machine.activation, config=REBUILDING)
    assert stats["bytes_spilled"] == 0
    return stats["bytes_recomputed"]


def nothing_is_rebuilt_in(work):
    results = []
    assert growth(lambda: results.append(work()), "bytes_recomputed") == [0]
    return results


@pytest.mark.parametrize("is_loaded_late", [False, True])
def test_a_setting_that_python_changes(machine, is_loaded_late):
    def job():
        gradients = []
        for _ in range(3):
            if not is_loaded_late:
                load("reading")
            torch.use_deterministic_algorithms(True)
            backward = forward(machine)
            torch.use_deterministic_algorithms(False)
            gradients.append(beside_a_reader(partial(nothing_is_rebuilt_in, backward)))
        return gradients

    assert like_stock(machine, job) > 0


def test_an_extension_whose_module_fails_to_start(machine):
    def job():
        backward = forward(machine)
        torch.use_deterministic_algorithms(False)
        spec = importlib.util.spec_from_file_location("reading", extension.library("reading"))
        with pytest.raises(ImportError, match="PyInit_reading"):
            importlib.util.module_from_spec(spec)
        return nothing_is_rebuilt_in(backward)

    assert like_stock(machine, job) > 0


def test_a_setting_that_an_extension_changes(machine):
    def job():
        gradients, backward = [], forward(machine)
        for _ in range(3):
            load("changing").set_determinism(False)
            gradients.append(beside_a_reader(partial(nothing_is_rebuilt_in, backward)))
            load("changing").set_determinism(True)
            backward = forward(machine)
        return gradients

    assert like_stock(machine, job) > 0


def test_a_tensor_that_is_saved_after_the_change(machine):
    def job():
        load("reading")
        x = first = machine.batch().requires_grad_()
        for _ in range(48):
            torch.use_deterministic_algorithms(True)
            x = x + 1
            torch.use_deterministic_algorithms(False)
            x = x.cos()
        return nothing_is_rebuilt_in(lambda: torch.autograd.grad(x.sum(), first))

    like_stock(machine, job)


def test_a_deferred_loss(machine):
    rows, classes = (4096, 16384) if machine.device == "cuda" else (512, 2048)

    def job():
        load("reading")
        logits = torch.randn(rows, classes, device=machine.device, dtype=torch.bfloat16)
        labels = torch.randint(classes, (rows,), device=machine.device)
        loss = F.cross_entropy(logits.requires_grad_().float(), labels)
        torch.use_deterministic_algorithms(False)
        return beside_a_reader(lambda: torch.autograd.grad(loss, logits))

    stats = machine.like_stock(job, moves=False, budget=rows * classes * 11)
    assert stats["bytes_tiled"] > 0


def test_a_change_that_no_recipe_depends_on_rebuilds_nothing_early(machine):
    def job():
        load("reading")
        backward = forward(machine)
        nothing_is_rebuilt_in(lambda: torch.use_deterministic_algorithms(True))
        nothing_is_rebuilt_in(lambda: torch.set_float32_matmul_precision("high"))
        return backward()

    assert like_stock(machine, job) > 0


def test_a_change_in_every_step_soon_leads_to_copies(machine):
    def step():
        torch.use_deterministic_algorithms(True)
        backward = forward(machine)
        torch.use_deterministic_algorithms(False)
        return backward()

    def job():
        load("reading")
        return [step() for _ in range(10)], nothing_is_rebuilt_in(step)

    assert like_stock(machine, job) > 0


def test_a_few_early_changes_cost_nothing_later(machine):
    def job():
        load("reading")
        for step in range(10):
            backward = forward(machine)
            if step < 4:
                torch.use_deterministic_algorithms(False)
                torch.use_deterministic_algorithms(True)
            rebuilt = growth(backward, "bytes_recomputed")
        assert rebuilt > [0] or not _native.open_devices()
        return forward(machine)()

    like_stock(machine, job)


def test_a_change_for_which_the_host_has_no_room(machine):
    def job():
        load("reading")
        backward = forward(machine)
        torch.use_deterministic_algorithms(False)
        if _native.open_devices():
            with pytest.raises(RuntimeError, match="has changed a global setting"):
                beside_a_reader(backward)
        torch.use_deterministic_algorithms(True)
        del backward
        backward = forward(machine)
        torch.use_deterministic_algorithms(False)
        torch.use_deterministic_algorithms(True)
        return backward()

    budget = 24 * machine.activation
    machine.like_stock(job, budget=budget, host_budget=budget // 2, config=REBUILDING)


def test_a_change_after_disable(machine):
    def job():
        load("reading")
        backward = forward(machine)
        halomem.disable()
        torch.use_deterministic_algorithms(False)
        return beside_a_reader(backward)

    assert like_stock(machine, job) > 0


@pytest.mark.parametrize("runs_backward", [True, False])
def test_a_change_while_another_thread_uses_or_frees_the_graph(machine, runs_backward):
    def change(is_ready):
        is_ready.wait()
        torch.use_deterministic_algorithms(False)

    def job():
        load("reading")
        gradients, weight = [], torch.randn(WIDTH, WIDTH, device=machine.device) / WIDTH
        for _ in range(6):
            torch.use_deterministic_algorithms(True)
            backward = forward(machine, lambda x: x @ weight)
            with ThreadPoolExecutor() as pool:
                changed = pool.submit(change, is_ready := threading.Barrier(2))
                is_ready.wait()
                gradients.append(runs_backward and backward())
                del backward
                changed.result()
        assert not _native.open_devices() or in_use() < machine.activation
        return gradients

    like_stock(machine, job)


def test_backward_reaches_a_tensor_that_a_change_is_rebuilding(machine):
    def change(has_begun):
        has_begun.wait()
        torch.use_deterministic_algorithms(False)

    def step():
        torch.use_deterministic_algorithms(True)
        x = machine.batch().requires_grad_()
        # Only the input of `cos` can be dropped. The change comes during the long sum in the
        # backward of `expand`, which is the last operator before that input is unpacked.
        wide = (x.sin() + 1).cos().expand(2000, -1, -1)
        wide.register_hook(lambda _: has_begun.set())
        loss = reduce(lambda it, _: it * machine.batch(), range(22), wide.sum(0)).sum()
        with ThreadPoolExecutor() as pool:
            changed = pool.submit(change, has_begun := threading.Event())
            gradient = digest(torch.autograd.grad(loss, x))
            changed.result()
        return gradient

    def job():
        load("reading")
        return [step() for _ in range(7)]

    assert (
        machine.like_stock(job, budget=24 * machine.activation, config=REBUILDING)[
            "bytes_recomputed"
        ]
        > 0
    )


OTHER_VALUES = {
    "backends.cuda.matmul.allow_fp16_accumulation": True,
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction": False,
    "backends.cudnn.enabled": False,
    "backends.cudnn.deterministic": True,
    "backends.mkldnn.deterministic": True,
    "backends.fp32_precision": "ieee",
    "utils.deterministic.fill_uninitialized_memory": False,
}


@pytest.mark.parametrize("name", OTHER_VALUES)
def test_each_way_to_change_a_setting_is_heard(machine, name):
    *path, last = name.split(".")
    owner = reduce(getattr, path, torch)
    if not hasattr(owner, last):
        pytest.skip("this PyTorch has no such setting")

    def job():
        load("reading")
        weight = torch.randn(WIDTH, WIDTH, device=machine.device) / WIDTH
        backward = forward(machine, lambda x: x @ weight)
        early = growth(lambda: setattr(owner, last, OTHER_VALUES[name]), "bytes_recomputed")
        assert early > [0] or not _native.open_devices()
        return backward()

    like_stock(machine, job)
