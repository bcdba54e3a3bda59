"""How much is dropped and rebuilt, and when, in place of being copied."""

import pytest
from jobs import (
    MIB,
    REBUILDING,
    WIDTH,
    Machine,
    Rebuilding,
    figure,
    growth,
)

import torch
from torch import nn


def copies_nothing(action):
    before = figure("bytes_moved")
    result = action()
    assert figure("bytes_moved") == before
    return result


@pytest.mark.quick
def test_a_warm_step_copies_nothing_and_rebuilds_only_the_excess(rebuilding, machine):
    def job():
        model = machine.mlp()
        machine.train(model, 3)
        before = figure("bytes_recomputed")
        result = copies_nothing(lambda: machine.train(model, 2))
        assert figure("bytes_recomputed") - before <= 2 * 12 * machine.activation
        return result

    rebuilding.like_stock(job, budget=machine.budget + 8 * machine.activation)


def test_a_step_gets_a_forecast_with_its_rebuilding(rebuilding, machine):
    forecast = rebuilding.like_stock(lambda: machine.train(machine.mlp(), 4))["forecast"]
    parts = [forecast[key] for key in ("compute", "rebuilding", "copying", "queueing")]
    assert min(parts[:2]) > 0 and forecast["seconds"] == pytest.approx(sum(parts))


def test_it_can_be_turned_off(machine, tmp_path):
    config = tmp_path / "halomem.toml"
    config.write_text(REBUILDING.read_text() + "recompute = false\n")
    stats = machine.like_stock(lambda: machine.train(machine.mlp(), 4), config=config)
    assert stats["bytes_recomputed"] == 0


def test_a_plan_is_scaled_to_a_size_that_is_new(rebuilding, machine):
    def job():
        model, shares = machine.mlp(24), iter([1, 1, 0.9, 0.8, 1.1, 0.85, 1.05])

        def step():
            model(machine.batch(next(shares))).square().mean().backward()

        for _ in range(4):
            step()
        copies_nothing(lambda: [step() for _ in range(3)])
        return [parameter.grad for parameter in model.parameters()]

    rebuilding.like_stock(job, budget=36 * machine.activation + 4 * MIB)


@pytest.mark.quick
def test_the_first_step_drops_and_copies_nothing(rebuilding, machine):
    def job():
        return copies_nothing(lambda: machine.train(machine.mlp(24), 1))

    rebuilding.like_stock(job, budget=40 * machine.activation + 4 * MIB)


def test_an_outlier_and_a_new_branch_in_a_job_that_fits_are_met_by_dropping(rebuilding, machine):
    def job():
        model = machine.mlp(24)

        def step(share):
            model(machine.batch(share)).square().mean().backward()

        for share in [0.6, 0.55, 0.6, 0.5]:
            step(share)
        assert figure("bytes_recomputed") == 0
        for odd in [lambda: step(1.1), lambda: model[1:](machine.batch(1.1)).sum().backward()]:
            # A GPU copies the batch, which alone has no recipe.
            most = 1.1 * machine.activation if machine.device == "cuda" else 0
            assert growth(odd, "bytes_written_back")[0] <= most
            step(0.6)
        return [parameter.grad for parameter in model.parameters()]

    rebuilding.like_stock(job, budget=36 * machine.activation + 4 * MIB)


def test_an_outlier_in_which_more_tensors_can_move_is_met_by_dropping():
    machine = Machine("cpu")

    def job():
        model = machine.mlp(24)

        def step(share):
            x = machine.batch(share)
            for block in model:
                # This slice reaches 64 KiB in the outlier alone.
                x = block(x + x[:, :24].tanh().mean())
            x.square().mean().backward()

        for _ in range(4):
            step(1)
        assert figure("bytes_recomputed") == 0
        assert growth(lambda: step(2), "bytes_written_back")[0] <= 2 * machine.activation
        return [parameter.grad for parameter in model.parameters()]

    Rebuilding(machine).like_stock(job, budget=60 * machine.activation + 4 * MIB)


@pytest.mark.parametrize("link", ["1GB", "10000GB"])
@pytest.mark.parametrize("host", [2, 12])
def test_what_the_host_has_no_room_for_is_rebuilt_however_fast_the_link(
    machine, tmp_path, link, host
):
    config = tmp_path / "halomem.toml"
    config.write_text(f'policy.halo.link = "{link}"')

    def job():
        model, shares = machine.mlp(24), [1, 1, 1, 1, 0.9, 1.1, 1]
        return machine.train(model, 7, lambda it: model(machine.batch(shares[it])).square().mean())

    budget, host_budget = 36 * machine.activation + 4 * MIB, host * machine.activation
    stats = machine.like_stock(job, budget=budget, host_budget=host_budget, config=config)
    assert stats["bytes_recomputed"] > 0 and stats["bytes_spilled"] == 0


@pytest.mark.parametrize(("budget", "steps"), [(22, 13), (24, 9), (25, 17), (28, 17)])
def test_rebuilding_from_weights_that_are_away_stops_spilling(budget, steps):
    machine = Machine("cpu")

    def job():
        layer = nn.TransformerEncoderLayer(192, 1, 768, activation="gelu", batch_first=True)
        model, spilled = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), []

        def loss_of(_):
            spilled.append(figure("bytes_spilled"))
            return model(torch.randn(8, 128, 192)).square().mean()

        state = machine.train(model, steps, loss_of)[1]
        return state, spilled[-1] - spilled[-3]

    Rebuilding(machine).like_stock(job, budget=budget * MIB)


@pytest.mark.parametrize("shares", [(1, 1, 0.25), (0.25, 0.25, 1)], ids=["smaller", "larger"])
def test_one_tensor_of_another_size_says_little_about_the_rest_of_its_pass(
    rebuilding, machine, shares
):
    def job():
        model = machine.mlp()

        def loss_of(step):
            return (model(machine.batch())[: int(machine.rows * shares[step])] * 2).square().mean()

        return machine.train(model, 3, loss_of)

    stats = rebuilding.like_stock(job, budget=machine.budget + 6 * machine.activation)
    assert stats["bytes_written_back"] <= 4 * machine.activation


@pytest.mark.parametrize("odd_steps", [range(3), range(5, 8)], ids=["first", "later"])
def test_rebuilding_resumes_after_steps_that_had_no_recipes(machine, rebuilding, odd_steps):
    def job():
        model, own = nn.Linear(WIDTH, WIDTH).to(machine.device), torch.Generator(machine.device)

        def loss_of(step):
            x = model(machine.batch())
            for _ in range(30):
                x = x.sin()
                if step in odd_steps:
                    x.detach().bernoulli_(0.5, generator=own)
            return x.mean()

        return machine.train(model, 24, loss_of)

    recent = rebuilding.like_stock(job)["recent"]
    assert recent["bytes_recomputed"] > max(recent["bytes_moved"], 6 * machine.activation)
