"""Memory that is plentiful, scarce, or gone."""

import itertools
import os

import halomem
import pytest
from jobs import COPIES_ONLY, MIB, Heavy, Machine, in_child

import torch

GIB = 1 << 30


@pytest.mark.quick
def test_a_job_that_fits_moves_and_pins_nothing(machine):
    budget = 4 * machine.budget
    stats = machine.like_stock(lambda: machine.train(machine.mlp()), moves=False, budget=budget)
    assert stats["bytes_moved"] == stats["bytes_spilled"] == 0
    assert stats["slow"]["reserved"]["high_water"] == 0


def test_it_pins_little_more_than_it_offloads(machine):
    # 2.08 GiB on a GPU, which rounding to a power of two would nearly double.
    count = 266

    def job():
        x = machine.batch().requires_grad_()
        y = x
        for _ in range(count + machine.budget // machine.activation):
            y = y.sin()
        y.sum().backward()
        return x.grad

    slow = machine.like_stock(job, config=COPIES_ONLY)["slow"]
    assert slow["used"]["high_water"] >= count * machine.activation
    assert slow["reserved"]["high_water"] < 1.05 * slow["used"]["high_water"]


def survives_running_out(machine):
    model = machine.mlp()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        model(machine.batch(32)).sum().backward()
    message = str(caught.value)
    del caught
    torch.manual_seed(1)
    return message, machine.train(model)


@pytest.mark.quick
def test_full_tiers_raise_and_the_next_smaller_batch_runs(machine):
    def stock():
        model = machine.mlp()
        torch.manual_seed(1)
        return machine.train(model)

    (message, result), stats = machine.run(
        lambda: survives_running_out(machine), host_budget=2 * machine.budget
    )
    assert result == machine.stock(stock)
    assert message.startswith("CUDA out of memory." if machine.device == "cuda" else "DefaultCPU")
    for part in (f"Tried to allocate {32 * machine.activation / MIB:.2f} MiB", "--host-budget"):
        assert part in message
    assert stats["out_of_memory"] == 1


def test_a_cgroup_limit_is_an_error_and_not_a_kill(machine, tmp_path, monkeypatch):
    group = tmp_path / "sys/fs/cgroup/job"
    group.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job\n")
    (group / "memory.max").write_text(str(16 * GIB))
    # A sixteenth of the limit is kept as a margin.
    (group / "memory.current").write_text(str(15 * GIB - 3 * machine.budget))
    monkeypatch.setenv("HALOMEM_FSROOT", str(tmp_path))
    (message, _), stats = machine.run(lambda: survives_running_out(machine))
    assert "the cgroup's memory limit" in message
    assert stats["slow"]["reserved"]["high_water"] <= 3 * machine.budget


@pytest.mark.whole_card
def test_another_process_takes_most_of_the_card(gpu):
    def job():
        (started, start), (taken, take) = os.pipe(), os.pipe()
        if os.fork() == 0:
            os.close(start)
            os.read(started, 1)
            free = torch.cuda.mem_get_info()[0]
            hoard = torch.empty(free - 1200 * MIB, dtype=torch.uint8, device="cuda")
            os.write(take, b"!")
            os.read(started, 1)
            os._exit(len(hoard) == 0)
        halomem.enable(budget="8GiB")
        model = gpu.mlp(48)
        model(gpu.batch(0.01)).sum().backward()
        os.write(start, b"!")
        os.read(taken, 1)
        history, _ = gpu.train(model)
        os.close(start)
        os.wait()
        return len(history), halomem.stats()

    steps, stats = in_child(job)
    assert steps == 3 and stats["bytes_moved"] > 0 and stats["bytes_spilled"] == 0
    assert stats["fast"]["capacity"] < GIB


@pytest.mark.parametrize("policy", ["halo", "lru"])
def test_a_job_that_nearly_fills_both_tiers_runs_without_spilling(policy):
    heavy = Heavy(Machine("cpu"))

    def job():
        # Layers of two sizes, and a first one that is far larger.
        widths = [16 * heavy.width, *[heavy.width, heavy.width, heavy.width * 43 // 16] * 8]
        layers = [torch.nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths)]
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(5):
            model(torch.randn(8, widths[0])).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    need = 4 * (16 + 8 + 15 * 43 / 16) * heavy.weight
    budget = 96 * heavy.weight
    # Beyond the excess, the host needs room for the largest tensor and one victim to change places.
    # Up to a sixteenth of it is in holes that are too small.
    host_budget = int((need - budget + (16 + 43 / 16) * heavy.weight) * 16 / 15)
    stats = heavy.like_stock(job, budget=budget, host_budget=host_budget, policy=policy)
    assert stats["recent"]["bytes_spilled"] == 0
