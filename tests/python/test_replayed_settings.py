"""A replay runs under the settings of its forward, and leaves the job's own as they were."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch.nn.functional as F
from jobs import WIDTH, digest, in_thread

import torch

UPWARD, TO_NEAREST = 0x800, 0


@contextmanager
def setting(change, during, after):
    change(during)
    yield
    change(after)


def in_bfloat16():
    return setting(torch.set_default_dtype, torch.bfloat16, torch.float32)


def without_nnpack():
    torch.backends.mkldnn.enabled = False
    return torch.backends.nnpack.flags(enabled=False)


def filling_nothing(is_on):
    torch.utils.deterministic.fill_uninitialized_memory = not is_on


def plus_the_fill(x, *_):
    return x + torch.empty(x.shape, device=x.device).nan_to_num(0.5)


# Each with something that depends on it, and is made of `x`, some counts, and a kernel.
SETTINGS = {
    "a fraction of integers": (in_bfloat16, lambda x, counts, _: x + counts * 0.003),
    "a quotient of integers": (in_bfloat16, lambda x, counts, _: x + counts / 700),
    "a comparison": (in_bfloat16, lambda x, counts, _: x + (counts % 4 + 256 > 256.5)),
    "a new tensor": (in_bfloat16, lambda x, *_: x + torch.full(x.shape, 0.3, device=x.device)),
    "oneDNN": (partial(torch.backends.mkldnn.flags, enabled=False), lambda x, *_: F.gelu(x)),
    "NNPACK": (without_nnpack, lambda x, _, it: F.conv2d(x.view(-1, 8, 4, 4), it, padding=1)),
    "determinism": (
        partial(setting, torch.use_deterministic_algorithms, True, False),
        plus_the_fill,
    ),
    "the fill": (partial(setting, filling_nothing, False, True), plus_the_fill),
    "fewer multiprocessors": (
        partial(setting, torch._C._set_sm_carveout_experimental, 100, None),
        lambda x, *_: F.linear(x, x[:WIDTH].detach() / WIDTH, x[0].detach()),
    ),
    "rounding": (
        partial(setting, ctypes.CDLL("libm.so.6").fesetround, UPWARD, TO_NEAREST),
        lambda x, *_: x * 0.7 + 0.1,
    ),
    "denormals": (
        partial(setting, torch.set_flush_denormal, False, True),
        lambda x, *_: x + x.detach() * 1e-39 * 1e30 * 1e9,
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_holds_only_around_the_forward(rebuilding, machine, name):
    around, operator = SETTINGS[name]

    def job():
        gradients, kernel = [], torch.randn(8, 8, 3, 3, device=machine.device) / 9
        counts = (machine.batch().abs() * 300).short()
        for _ in range(3):
            x = first = machine.batch().requires_grad_()
            with around():
                for _ in range(24):
                    x = operator(x, counts, kernel).view_as(x).cos().cos()
            gradients.append(digest(torch.autograd.grad(x.sum(), first)))
        return gradients

    rebuilding.like_stock(job, budget=24 * machine.activation)


def cosines(x):
    for _ in range(24):
        x = x.cos().cos()
    return x


def test_a_rebuild_does_not_wait_for_an_operator_that_waits_for_it(rebuilding, machine):
    def job():
        has_begun, is_over, gradients = threading.Event(), threading.Event(), []

        @torch.library.custom_op("waiting::for_backward", mutates_args=())
        def wait(x: torch.Tensor) -> bool:
            has_begun.set()
            return is_over.wait(50)

        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(wait, torch.ones(1))
            has_begun.wait()
            for _ in range(3):
                x = first = machine.batch().requires_grad_()
                with setting(torch.use_deterministic_algorithms, True, False):
                    x = cosines(x)
                gradients.append(digest(torch.autograd.grad(x.sum(), first)))
            is_over.set()
        assert waiting.result()
        return gradients

    rebuilding.like_stock(job, budget=24 * machine.activation)


def test_a_rebuild_leaves_the_number_of_threads_that_new_ones_get(rebuilding, machine):
    def forward():
        return cosines(machine.batch().requires_grad_()).sum()

    def job():
        torch.set_num_threads(2)
        assert torch.get_num_threads() == 2
        in_thread(partial(torch.set_num_threads, 1))
        for _ in range(3):
            in_thread(forward).backward()
        return in_thread(torch.get_num_threads)

    rebuilding.like_stock(partial(in_thread, job), budget=24 * machine.activation)


def test_a_rebuild_leaves_mkls_threads_when_only_openmps_were_limited(rebuilding, machine):
    def job():
        torch.set_num_threads(2)
        library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
        loss = cosines(machine.batch().requires_grad_()).sum()
        # As threadpoolctl does.
        with setting(library.omp_set_num_threads, 1, 2):
            loss.backward()
        return torch.__config__.parallel_info()

    rebuilding.like_stock(job, budget=24 * machine.activation)


def test_a_rebuild_flushes_denormals_as_the_forwards_workers_did(rebuilding, machine):
    def job():
        torch.set_num_threads(2)
        # The worker that this starts keeps denormals. Those of later threads flush them.
        machine.batch().exp()
        torch.set_flush_denormal(True)
        gradients = []
        for _ in range(3):
            x = first = machine.batch().requires_grad_()
            for _ in range(24):
                x = (x + x.detach() * 1e-20 * 1e-19 * 1e20 * 1e19).cos().cos()
            gradients.append(digest(in_thread(partial(torch.autograd.grad, x.sum(), first))))
        return gradients

    rebuilding.like_stock(partial(in_thread, job), budget=24 * machine.activation)


@pytest.mark.quick
def test_another_thread_never_sees_the_settings_of_a_rebuild(rebuilding, machine):
    def job():
        torch.use_deterministic_algorithms(False)
        # Its backward runs without the GIL, and raises an error if it has to be deterministic.
        other, gradients = torch.ones(8, requires_grad=True), []
        for _ in range(200):
            other = other.put(torch.arange(4), torch.ones(4))
        large, places = torch.ones(1 << 16), torch.arange(4)

        def keep_busy(is_over):
            torch.set_num_threads(2)
            while not is_over.is_set():
                other.sum().backward(retain_graph=True)
                # This sleeps while a worker clones, and then reads the setting.
                for _ in range(20):
                    large.put(places, large[:4])

        for _ in range(3):
            x = first = machine.batch().requires_grad_()
            with setting(torch.use_deterministic_algorithms, True, False):
                x = cosines(x)
            with ThreadPoolExecutor() as pool:
                busy = pool.submit(keep_busy, is_over := threading.Event())
                try:
                    gradients.append(digest(torch.autograd.grad(x.sum(), first)))
                finally:
                    is_over.set()
                busy.result()
        return gradients

    rebuilding.like_stock(job, budget=24 * machine.activation)


@pytest.mark.quick
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs PyTorch 2.9")
def test_a_precision_that_is_inherited_still_is_after_a_rebuild(rebuilding, machine):
    def job():
        torch.backends.fp32_precision = "ieee"
        loss = machine.mlp()(machine.batch()).sum()
        with setting(partial(setattr, torch.backends, "fp32_precision"), "tf32", "ieee"):
            loss.backward()
        return [it.matmul.fp32_precision for it in (torch.backends.mkldnn, torch.backends.cuda)]

    rebuilding.like_stock(job, budget=12 * machine.activation)
