"""Seeded random programs of odd habits, compared with stock PyTorch while tensors move and drop.

`PROGRAMS=500 pytest tests/python/test_random_programs.py` is the long run.
"""

import os
import random
from contextlib import contextmanager

import extension
import pytest
import torch.nn.functional as F
from halomem import _native
from jobs import MIB, REBUILDING, VERIFYING, WIDTH, digest, in_thread

import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("real_times")

LAYERS = 24
STEPS = 7
# Habits start late, once a plan stands that did not foresee them. With an odd seed they start at
# once and each batch has its own size, so that tensors are dropped at the moment of need.
FIRST_ODD_STEP = 4
SEEDS = [pytest.param(0, marks=pytest.mark.quick), *range(1, int(os.getenv("PROGRAMS", 8)))]


class Counted(torch.autograd.Function):
    """A fused kernel's stand-in, which keeps a log as it runs."""

    @staticmethod
    def forward(ctx, x, log):
        log.append("forward")
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos(), None


def write_by_address(tensor):
    alias = torch.from_dlpack(tensor.detach())
    alias[:, :4] = 0.5


def on_slow_stream(tensor, action):
    if not tensor.is_cuda:
        return action()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000)
        action()
    torch.cuda.current_stream().wait_stream(side)


def fail(tensor):
    with pytest.raises(RuntimeError):
        tensor.data.add_(torch.ones(3, 5, 7, device=tensor.device))


@contextmanager
def lower_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


def with_lower_precision(it, x):
    with lower_precision():
        return it.linear(x)


# What a layer computes, from its own tensors and its input.
LAYER_KINDS = [
    lambda it, x: it.linear(x),
    lambda it, x: F.gelu(x) * it.gain,
    lambda it, x: F.dropout(x, 0.2),
    lambda it, x: x + it.mask,
    lambda it, x: torch.normal(x.detach(), 0.1) + x * torch.empty_like(x).uniform_(0.9, 1.1),
    lambda it, x: Counted.apply(x, it.log),
    lambda it, x: it.norm(x),
    lambda it, x: F.layer_norm(x, (WIDTH,), it.gain),
    lambda it, x: (x * 2).add_(1).relu_(),
    lambda it, x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda it, x: x.bfloat16().float() * it.gain,
    lambda it, x: F.rrelu(x, training=True),
    lambda it, x: x.t().contiguous().t() * len(it.log),
    with_lower_precision,
]
# What is done to a tensor behind autograd's back.
HABITS = [
    lambda x: x.data.mul_(0.9),
    lambda x: x.data[..., :7].clamp_(max=0.1),
    lambda x: setattr(x, "data", x.data.sign()),
    lambda x: write_by_address(x.view(-1, WIDTH) if x.is_contiguous() else x),
    lambda x: in_thread(lambda: x.data.add_(0.1)),
    lambda x: on_slow_stream(x, lambda: x.data.neg_()),
    lambda x: torch._foreach_mul_([x.data], 1.1),
    lambda x: x.requires_grad and not x.is_leaf and x.register_hook(lambda it: it / 2),
    lambda x: x.data_ptr(),
    fail,
    lambda x: x.data.copy_(extension.copy_after_allocating(x, 6)),
]


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.log = kind, ["made"]
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.register_buffer("mask", torch.randn(WIDTH))

    def forward(self, x):
        return self.kind(self, x)


@pytest.mark.parametrize("seed", SEEDS)
def test_odd_habits(machine, seed):
    def job():
        dice, seen = random.Random(seed), []
        layers = [Layer(dice.choice(LAYER_KINDS)) for _ in range(LAYERS)]
        model = nn.ModuleList(layers).to(machine.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def meddle(step, *tensors):
            if (step >= FIRST_ODD_STEP or seed % 2) and dice.random() < 0.25:
                dice.choice(HABITS)(dice.choice(tensors))

        for step in range(STEPS):
            x = machine.batch(dice.uniform(0.6, 1.2) if seed % 2 else 1).requires_grad_()
            for layer in model:
                y = layer(x)
                meddle(step, x, y, layer.gain, layer.mask, layer.linear.weight)
                x = y.sin()
                meddle(step, x, y)
            loss = x.square().mean()
            del x, y
            for layer in model:
                meddle(step, layer.gain, layer.mask, layer.linear.weight, layer.linear.bias)
            loss.backward(retain_graph=step == 5)
            seen.append(digest([loss, [p.grad for p in model.parameters()]]))
            optimizer.step()
            optimizer.zero_grad()
        logs = [layer.log for layer in model]
        return seen, model.state_dict(), logs, torch.rand(1, device=machine.device)

    extension.library()
    stats = machine.like_stock(job, config=REBUILDING, budget=20 * machine.activation + 4 * MIB)
    assert stats["bytes_recomputed"] > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_odd_habits_while_weights_and_state_move(heavy, seed):
    def job():
        dice, seen = random.Random(seed), []
        model = heavy.model(14)
        kind = dice.choice([torch.optim.AdamW, torch.optim.RMSprop])
        optimizer = kind(model.parameters(), 1e-4, foreach=dice.random() < 0.5)
        views = [block[0].weight.detach()[1:] for block in model[::3]]

        def meddle(*more):
            if dice.random() < 0.2:
                weight = dice.choice(model)[0].weight
                state = [it for key, it in optimizer.state[weight].items() if key == "exp_avg"]
                gradient = [] if weight.grad is None else [weight.grad]
                dice.choice(HABITS)(
                    dice.choice([weight, dice.choice(views), *gradient, *state, *more])
                )

        for block in model:
            block.register_forward_hook(lambda _block, _x, y: meddle(y))
            block[1].weight.register_hook(lambda _: meddle())
        for step in range(STEPS):
            with torch.autocast(heavy.device, torch.bfloat16, enabled=seed % 3 == 2):
                loss = heavy.loss(model, 128)
            loss.backward()
            meddle()
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 3 > 0)
            seen.append(digest(loss))
        return seen, views, model.state_dict(), optimizer.state_dict()["state"]

    extension.library()
    heavy.like_stock(job, config=REBUILDING if seed % 2 else VERIFYING)


@pytest.mark.parametrize("seed", SEEDS)
def test_odd_habits_while_updates_are_postponed(heavy, seed):
    def job():
        _native.set_postponing(True)
        dice, seen, model = random.Random(seed), [], heavy.model(20)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def meddle(*_):
            if dice.random() < 0.1:
                weight = dice.choice(model[12:])[0].weight
                state = [it for key, it in optimizer.state[weight].items() if key == "exp_avg"]
                gradient = [] if weight.grad is None else [weight.grad]
                # An extension would end all postponing.
                dice.choice(HABITS[:-1])(dice.choice([weight, *gradient, *state]))

        for block in model:
            block.register_forward_pre_hook(meddle)
        for step in range(STEPS):
            (loss := heavy.loss(model, dice.choice([128, 256]))).backward()
            optimizer.step()
            for _ in range(5):
                meddle()
            optimizer.zero_grad(set_to_none=step % 3 > 0)
            seen.append(digest(loss))
        assert not _native.open_devices() or _native.pieces_postponed() > 0
        return seen, model.state_dict(), optimizer.state_dict()["state"]

    heavy.like_stock(job, config=REBUILDING if seed % 2 else VERIFYING)
