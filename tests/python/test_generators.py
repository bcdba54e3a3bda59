"""Backward gets the noise that forward drew, whatever else uses the default generator."""

import ctypes
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import extension
import halomem
import pytest
import torch.nn.functional as F
from jobs import REBUILDING, growth, in_thread

import torch

pytestmark = pytest.mark.quick


def forward(machine):
    """A function that runs the backward, and says whether that had the forward's noise."""
    weight = torch.ones_like(machine.batch(), requires_grad=True)
    loss, total = 0, torch.zeros_like(weight, dtype=torch.float64)
    mean, spread = torch.zeros_like(weight), torch.ones_like(weight)
    for _ in range(32):
        # It checks its arguments before it draws, which gives another thread time to interfere.
        noise = weight * torch.normal(mean, spread)
        total += noise.detach()
        loss = loss + noise.sum()
    return lambda: bool((torch.autograd.grad(loss, weight)[0] - total).abs().max() < 0.01)


def beside(disturb, work):
    def repeat():
        dice = random.Random(0)
        # A fixed pause would fall into step with the job's operators.
        while not is_over.wait(dice.uniform(0, 0.001)):
            disturb()

    with ThreadPoolExecutor() as pool:
        is_over = threading.Event()
        other = pool.submit(repeat)
        try:
            result = work()
        finally:
            is_over.set()
        other.result()
    return result


def run(machine, job):
    results, stats = machine.run(job, budget=24 * machine.activation, config=REBUILDING)
    assert results and all(results)
    return stats


def test_another_thread_sets_the_seed(machine):
    def job():
        owner = torch.cuda if machine.device == "cuda" else torch.default_generator
        return beside(
            partial(owner.manual_seed, 1), lambda: [forward(machine)() for _ in range(30)]
        )

    assert run(machine, job)["bytes_recomputed"] > 0


def test_another_thread_never_reads_the_state_of_a_replay(machine):
    def job():
        owner, seen = torch.cuda if machine.device == "cuda" else torch, set()

        def look():
            seen.add(owner.get_rng_state().numpy().tobytes())

        backward = forward(machine)
        look()
        return beside(look, backward), len(seen) == 1

    assert run(machine, job)["bytes_recomputed"] > 0


@pytest.mark.parametrize("is_loaded_late", [False, True])
def test_an_extension_draws(machine, is_loaded_late):
    def job():
        early = is_loaded_late and forward(machine)
        draw, results = ctypes.CDLL(extension.library("drawing")).draw, []

        def step():
            results.append((early or forward(machine))())

        assert growth(lambda: beside(draw, step), "bytes_recomputed") == [0]
        return results

    assert (run(machine, job)["bytes_recomputed"] > 0) == is_loaded_late


def test_attention_without_dropout_is_still_rebuilt_beside_such_an_extension(rebuilding, machine):
    def job():
        ctypes.CDLL(extension.library("drawing"))
        x = machine.batch().view(-1, 2, 64, 64).requires_grad_()
        loss = sum(F.scaled_dot_product_attention(x, x, x).sum() for _ in range(32))
        return torch.autograd.grad(loss, x), machine.batch()

    rebuilding.like_stock(job, budget=24 * machine.activation)


def test_another_thread_replays_a_graph_that_draws(gpu):
    def job():
        graph, noise = torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
        with torch.cuda.graph(graph):
            noise.normal_()
        return beside(graph.replay, lambda: [forward(gpu)() for _ in range(5)])

    assert run(gpu, job)["bytes_recomputed"] == 0


@pytest.mark.parametrize("is_disabled", [False, True])
def test_an_allocation_that_takes_its_stack_under_a_generators_lock(machine, tmp_path, is_disabled):
    def job():
        machine.train(machine.mlp(), 3)
        if is_disabled:
            halomem.disable()
        owner = torch.cuda if machine.device == "cuda" else torch
        weights = torch.ones(1000, device=machine.device)
        # On the CPU it allocates under the lock that reading the state takes with the GIL held.
        draw = partial(torch.multinomial, weights, 64, replacement=True)
        return beside(owner.get_rng_state, lambda: [draw() for _ in range(2000)][-1])

    machine.like_stock(job, trace=tmp_path / "job.trace")


def test_an_operator_that_raises_ends_its_turn(rebuilding, machine):
    def job():
        backward = forward(machine)
        with pytest.raises(RuntimeError) as caught:
            machine.batch().long().normal_()
        return caught.typename, in_thread(machine.batch), backward()

    rebuilding.like_stock(job, budget=24 * machine.activation)
