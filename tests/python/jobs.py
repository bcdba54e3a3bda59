"""Running a job with and without halomem, and the small models that the scenarios share."""

import ctypes
import hashlib
import multiprocessing
import os
import subprocess
import sys
import textwrap
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fake_cuda
import halomem
from halomem import _native

import torch
from torch import nn

MIB = 1 << 20
WIDTH = 128
TIMEOUT = float(os.environ.get("JOB_TIMEOUT", 240))
COPIES_ONLY = Path(__file__).with_name("copies-only.toml")
REBUILDING = Path(__file__).with_name("rebuilding.toml")
VERIFYING = Path(__file__).with_name("verifying.toml")


def digest(value):
    """The value with each tensor replaced by its type, shape and a hash of its bits."""
    if isinstance(value, torch.Tensor):
        # A copy, since taking its address would fix the tensor itself.
        dense = value.detach().to_dense().resolve_conj().to("cpu", copy=True).contiguous().view(-1)
        assert not dense.is_floating_point() or not dense.sum().isnan()
        bits = hashlib.sha256(
            (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
        ).hexdigest()
        return (str(value.dtype), tuple(value.shape), bits)
    if isinstance(value, dict):
        return {key: digest(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [digest(item) for item in value]
    return value


def in_thread(action):
    """The result of `action` on a thread of its own. What that raises is raised here."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(action).result()


def in_child(job):
    def run():
        try:
            sender.send((job(), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        assert receiver.poll(TIMEOUT), "the job hung"
        result, failure = receiver.recv()
    finally:
        child.kill()
        child.join()
    assert failure is None, failure
    return result


class Machine:
    """A GPU's pages are 32 times as large as a CPU's, and so are its jobs."""

    def __init__(self, device):
        self.device = device
        self.scale = 32 if device == "cuda" else 1
        self.rows = 512 * self.scale
        self.activation = self.rows * WIDTH * 4
        # Half of what `mlp` saves, and room for its weights and their state.
        self.budget = 12 * self.activation + 3 * MIB

    def stock(self, job):
        return in_child(lambda: self._seeded(job))

    def run(self, job, **settings):
        """The job's result under halomem, and the statistics after it."""

        def tiered():
            self._prepare()
            halomem.enable(**{"budget": self.budget, "backend": self.device, **settings})
            return self._seeded(job), halomem.stats()

        result, stats = in_child(tiered)
        assert stats["fast"]["reserved"]["high_water"] <= stats["fast"]["budget"]
        return result, stats

    def like_stock(self, job, moves=True, **settings):
        result, stats = self.run(job, **settings)
        assert result is not None and result == self.stock(job)
        spared = stats["bytes_moved"] + stats["bytes_recomputed"]
        assert spared > 0 or not moves, "the budget forced no move and no drop"
        return stats

    def _prepare(self):
        pass

    def _seeded(self, job):
        torch.set_num_threads(1)
        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
        return digest(job())

    def batch(self, share=1.0):
        return torch.randn(int(self.rows * share), WIDTH, device=self.device)

    def mlp(self, layers=12, extra=nn.Identity):
        blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), extra()) for _ in range(layers)]
        return nn.Sequential(*blocks).to(self.device)

    def train(self, model, steps=3, loss_of=None):
        """The loss and the gradients of each step, and the state after the last."""
        optimizer = torch.optim.AdamW(model.parameters())
        history = []
        for step in range(steps):
            loss = loss_of(step) if loss_of else model(self.batch()).square().mean()
            loss.backward()
            history.append(digest([loss, [p.grad for p in model.parameters()]]))
            optimizer.step()
            optimizer.zero_grad()
        return history, model.state_dict()

    def command(self, folder, source, *flags):
        return halomem_run(folder, source, "--backend", self.device, *flags)


class FakeMachine(Machine):
    """Simulated GPUs, which fail a job that breaks the driver's rules."""

    def __init__(self):
        super().__init__("cuda")

    def run(self, job, **settings):
        def checked():
            result = job()
            assert fake_cuda.faults() == []
            return result

        return super().run(checked, **settings)

    def _prepare(self):
        fake_cuda.start()


class Heavy:
    """Models of 32 weights, under a budget of about 24."""

    def __init__(self, machine):
        self.machine, self.device = machine, machine.device
        self.width = 1024 if machine.device == "cuda" else 256
        self.weight = self.width**2 * 4
        self.budget = 24 * self.weight
        self.settings = {"budget": self.budget, "config": COPIES_ONLY}

    def model(self, layers=32):
        with torch.device(self.device):
            blocks = [
                (nn.Linear(self.width, self.width), nn.LayerNorm(self.width)) for _ in range(layers)
            ]
        return nn.Sequential(*[nn.Sequential(*block, nn.Tanh()) for block in blocks])

    def compiled(self, model):
        """Inductor's kernels for the CPU count as an extension, so there the graphs run eagerly."""
        steady_inductor()
        backend = "inductor" if self.device == "cuda" else "aot_eager"
        return nn.Sequential(*[torch.compile(block, backend=backend) for block in model])

    def batch(self, rows=64):
        return torch.randn(rows, self.width, device=self.device)

    def loss(self, model, rows=64):
        return (model(self.batch(rows)) * self.batch(rows)).mean()

    def train(self, model, optimizer, steps=3, between=lambda step: None):
        for step in range(steps):
            self.loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            between(step)
        return model.state_dict(), optimizer.state_dict()["state"]

    def like_stock(self, job, **settings):
        return self.machine.like_stock(job, **{**self.settings, **settings})

    def run(self, job, **settings):
        return self.machine.run(job, **{**self.settings, **settings})


def steady_inductor():
    """Otherwise two runs could time their way to different kernels."""
    from torch._inductor import config

    config.compile_threads, config.shape_padding, config.triton.autotune_pointwise = 1, False, False
    config.dynamic_scale_rblock = False


class Reading(torch.autograd.Function):
    """Passes `x` on, and calls `read` on the other tensors in backward."""

    @staticmethod
    def forward(ctx, x, read, *tensors):
        ctx.read = read
        ctx.save_for_backward(*tensors)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        tensors = ctx.saved_tensors
        ctx.read(*tensors)
        return gradient, None, *[None] * len(tensors)


def twice(tensor):
    """By a kernel that PyTorch launches without an operator."""
    code = "template <typename T> T twice(T x) { return x + x; }"
    return torch.cuda.jiterator._create_jit_fn(code)(tensor)


def figure(key):
    """One of halomem's figures; zero without halomem."""
    return halomem.stats()[key] if _native.open_devices() else 0


def growth(action, *keys):
    """How much those figures grow during `action`."""
    before = [figure(key) for key in keys]
    action()
    return [figure(key) - then for key, then in zip(keys, before, strict=True)]


class Rebuilding:
    def __init__(self, machine):
        self.machine = machine

    def like_stock(self, job, **settings):
        stats = self.machine.like_stock(job, config=REBUILDING, **settings)
        assert stats["bytes_recomputed"] > 0
        return stats


def halomem_run(folder, source, *flags):
    script = folder / "train.py"
    script.write_text(textwrap.dedent(source))
    return [sys.executable, "-m", "halomem", "run", *map(str, flags), str(script)]


def finished(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


def in_use():
    stats = halomem.stats()
    return stats["fast"]["used"]["current"] + stats["slow"]["used"]["current"]


def borrowing_operator(result, **names):
    """An operator on `x`, as a library that is known to keep no address would define it."""
    kernel = eval(f"lambda x: {result}", {"__name__": "bitsandbytes.test", "torch": torch, **names})
    schema = "(Tensor x) -> Tensor"
    return torch.library.custom_op("test::borrowing", kernel, mutates_args=(), schema=schema)
