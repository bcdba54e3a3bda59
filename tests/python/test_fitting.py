"""A job that fits, or nearly, is watched less, and is safe when it outgrows that."""

import itertools
import multiprocessing

import pytest
from halomem import _native
from jobs import COPIES_ONLY, MIB, REBUILDING, WIDTH, Machine, figure

import torch
from torch import nn

LAYERS = 200
WATCHED, AT_EASE = (True, True), (False, True)


def run(machine, shares, expected, deeper=None, **settings):
    """`expected` says for each step whether its first and its last activation can move. The step
    `deeper` has more layers than fit."""

    def job():
        first = nn.Linear(WIDTH, WIDTH, device=machine.device)

        def loss_of(step):
            hidden = first(machine.batch(shares[step]))
            early = _native.open_devices() and _native.can_move(hidden)
            for _ in range(LAYERS * 7 // 4 if step == deeper else LAYERS):
                hidden = (hidden * 1.25).sin()
            assert not _native.open_devices() or (early, _native.can_move(hidden)) == expected[step]
            return hidden.square().mean()

        return machine.train(first, len(shares), loss_of)

    return machine.like_stock(job, moves=False, budget=260 * machine.activation, **settings)


@pytest.mark.quick
def test_half_of_the_budget_goes_unwatched_until_a_step_does_not_fit(machine):
    stats = run(machine, [1] * 9, [WATCHED] * 3 + [AT_EASE] * 2 + [WATCHED] * 4, deeper=4)
    assert stats["bytes_moved"] + stats["bytes_recomputed"] > 0 and stats["bytes_spilled"] == 0


def test_an_outlier_batch_is_watched_from_its_start_and_so_is_met_by_dropping(machine):
    expected = [WATCHED] * 3 + [AT_EASE] + [WATCHED]
    stats = run(machine, [1] * 4 + [1.75], expected, config=REBUILDING)
    assert stats["bytes_recomputed"] > 10 * stats["bytes_written_back"]


def test_an_outlier_that_looks_like_a_pass_at_ease_is_met_by_dropping():
    machine = Machine("cpu")

    def job():
        model = nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(60)])
        optimizer = torch.optim.AdamW(model.parameters())
        for rows in [512] * 6 + [2048]:
            model(torch.randn(rows, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    stats = machine.like_stock(job, budget=28 * MIB, config=REBUILDING)
    assert stats["bytes_recomputed"] > 10 * stats["bytes_written_back"]


def test_a_trace_sees_every_activation(machine, tmp_path):
    run(machine, [1] * 5, [WATCHED] * 5, trace=tmp_path / "job.trace")


def run_short(machine, shares, **settings):
    """Returns the statistics, and for each step how many of its first activations can move and the
    bytes that it copies on demand."""

    def job():
        first, heads, late = nn.Linear(WIDTH, WIDTH, device=machine.device), [], []

        def loss_of(step):
            hidden, movable = first(machine.batch(shares[step])), []
            late.append(figure("bytes_on_demand"))
            for _ in range(LAYERS):
                hidden = (hidden * 1.25).sin()
                movable.append(bool(_native.open_devices()) and _native.can_move(hidden))
            heads.append([*movable, False].index(False))
            return hidden.square().mean()

        trained = machine.train(first, len(shares), loss_of)
        late.append(figure("bytes_on_demand"))
        if _native.open_devices():
            sender.send((heads, [after - before for before, after in itertools.pairwise(late)]))
        return trained

    receiver, sender = multiprocessing.Pipe(duplex=False)
    stats = machine.like_stock(job, budget=190 * machine.activation, **settings)
    assert stats["bytes_spilled"] == 0
    return stats, *receiver.recv()


@pytest.mark.quick
@pytest.mark.parametrize("config", [REBUILDING, COPIES_ONLY], ids=["drops", "copies"])
def test_with_a_small_excess_only_the_head_of_the_forward_is_watched(machine, config):
    stats, heads, late = run_short(machine, [1] * 6, config=config)
    assert heads[0] == LAYERS and len(set(heads[1:])) == 1 and 20 < heads[1] < LAYERS // 3
    assert late[3:] == [0] * 3
    # The figures of a line are those of a pass that was watched in full.
    assert max(site["bytes_per_pass"] for site in stats["sites"]) == LAYERS * machine.activation


def test_a_batch_too_large_for_the_head_is_watched_in_full(machine):
    _, heads, _ = run_short(machine, [1, 1, 0.5, 1, 1.5, 1.5], config=REBUILDING)
    assert heads[1] == heads[2] == heads[3] < LAYERS == heads[4] == heads[5]


def test_with_a_large_excess_the_whole_forward_is_watched(machine):
    assert run_short(machine, [1.5] * 4)[1] == [LAYERS] * 4


def test_what_lasts_can_move_though_it_was_made_at_ease(machine):
    def job():
        first, kept, movable = nn.Linear(WIDTH, WIDTH, device=machine.device), [], []

        def loss_of(step):
            hidden = first(machine.batch())
            copy = hidden.detach().clone()
            for layer in range(LAYERS):
                hidden = (hidden * 1.25).sin()
                kept.extend([hidden.detach()] if layer < 3 else [])
            if _native.open_devices():
                movable.append((_native.can_move(copy), _native.can_move(kept[-1])))
            return hidden.square().mean()

        trained = machine.train(first, 8, loss_of)
        # The third step at ease finds that the script keeps what goes unwatched.
        assert movable in ([], [(True, True)] * 3 + [(True, False)] * 3 + [(True, True)] * 2)
        return trained

    machine.like_stock(job, moves=False, budget=260 * machine.activation)


def test_graphs_that_the_script_keeps_leave_at_most_half_of_the_budget_unwatched(machine):
    def job():
        first, kept = nn.Linear(WIDTH, WIDTH, device=machine.device), []

        def forward():
            hidden = first(machine.batch())
            for _ in range(LAYERS):
                hidden = (hidden * 1.25).sin()
            return hidden.square().mean()

        def loss_of(step):
            for _ in range(3 if step == 3 else 0):
                kept.append(forward())
                kept[-1].backward(retain_graph=True)
            return forward()

        return machine.train(first, 6, loss_of)

    assert machine.like_stock(job, budget=190 * machine.activation)["bytes_spilled"] == 0
