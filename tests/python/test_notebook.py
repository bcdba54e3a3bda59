"""Changing the budget of a process that is running, lifting it, and showing its report."""

import html
import inspect
import re
import threading

import halomem
import pytest
from halomem import _native
from jobs import MIB, REBUILDING, growth, in_child
from torch.optim.optimizer import _global_optimizer_post_hooks

import torch

KEYS = ("bytes_moved", "bytes_spilled")


def if_enabled(action, *arguments):
    if _native.open_devices():
        action(*arguments)


def test_the_budget_can_be_raised_and_lowered_between_steps(heavy):
    def job():
        model = heavy.model()
        optimizer, seen = torch.optim.AdamW(model.parameters()), []
        for weights in (24, 200, 16, 400, 24):
            if_enabled(halomem.enable, weights * heavy.weight)
            heavy.train(model, optimizer, 2)
            (moved,) = growth(lambda: heavy.train(model, optimizer, 1), "bytes_moved")
            if _native.open_devices():
                fast = halomem.stats()["fast"]
                assert fast["reserved"]["current"] <= fast["budget"] == weights * heavy.weight
                seen.append(moved > 0)
        assert seen in ([], [True, False, True, False, True])
        return model.state_dict()

    def tiered():
        halomem.enable(heavy.budget, backend=heavy.device)
        return heavy.machine._seeded(job)

    assert in_child(tiered) == heavy.machine.stock(job)


def test_a_lower_budget_takes_effect_at_once(heavy):
    def job():
        model = heavy.model()
        halomem.enable(8 * heavy.weight)
        assert halomem.stats()["fast"]["reserved"]["current"] <= 8 * heavy.weight
        with pytest.raises(halomem.HalomemError, match="is more than the"):
            halomem.enable("900TiB")
        with pytest.warns(UserWarning, match="can't change policy"):
            halomem.enable(policy="lru")
        return halomem.stats()["fast"]["budget"], len(model)

    def tiered():
        halomem.enable(64 * heavy.weight, backend=heavy.device)
        return job()

    assert in_child(tiered) == (8 * heavy.weight, 32)


def patched():
    return [
        inspect.getattr_static(threading.Thread, "_bootstrap_inner"),
        torch.serialization._save,
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        len(_global_optimizer_post_hooks),
    ]


def test_disabling_brings_everything_back_even_inside_a_graph_and_enabling_resumes(heavy):
    def job(stock_functions=None):
        model = heavy.model()
        optimizer = torch.optim.AdamW(model.parameters())
        heavy.train(model, optimizer)
        loss = heavy.loss(model, 256)
        if_enabled(halomem.disable)
        loss.backward()
        figures = growth(lambda: heavy.train(model, optimizer), "bytes_moved", "bytes_across_link")
        if stock_functions:
            assert patched() == stock_functions and figures == [0, 0]
            assert halomem.stats()["slow"]["used"]["current"] == 0
        results = [{name: it.clone().sum() for name, it in model.state_dict().items()}]
        del model, optimizer, loss
        if_enabled(halomem.enable, heavy.budget + 8 * heavy.weight)
        model = heavy.model()
        optimizer = torch.optim.AdamW(model.parameters())
        moved, spilled = growth(lambda: results.append(heavy.train(model, optimizer)), *KEYS)
        assert not stock_functions or (moved > 0 and spilled == 0 and patched() != stock_functions)
        return results

    def tiered():
        before = patched()
        halomem.enable(heavy.budget, backend=heavy.device, config=REBUILDING)
        return heavy.machine._seeded(lambda: job(before))

    assert in_child(tiered) == heavy.machine.stock(job)


def test_disabling_is_refused_while_the_tensors_do_not_fit_the_card(simulated):
    def job():
        size = torch.cuda.mem_get_info()[1] // 4
        kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(5)]
        with pytest.raises(halomem.HalomemError, match="stays enabled"):
            halomem.disable()
        del kept[1:]
        halomem.disable()
        return halomem.stats()["slow"]["used"]["current"]

    def tiered():
        simulated._prepare()
        halomem.enable(simulated.budget, backend="cuda")
        return job()

    assert in_child(tiered) == 0


def test_a_late_call_says_what_it_cannot_cover(caplog):
    def job():
        kept = [torch.ones(MIB)]
        kept.append(kept[0][1:])
        halomem.enable(64 * MIB, backend="cpu")
        kept.append(torch.ones(2 * MIB))
        halomem.disable()
        halomem.enable(64 * MIB)
        return [it.message for it in caplog.records if it.levelname == "WARNING"]

    assert [it.partition(" of tensors")[0] for it in in_child(job)] == [
        "4.00 MiB",
        "8.00 MiB",
    ]


def test_the_report_shows_inline(machine, tmp_path):
    def job():
        machine.train(machine.mlp())
        return halomem.report()._repr_mimebundle_(include=None, exclude=None)

    shown, _ = machine.run(job, report=tmp_path / "job.txt")
    page = html.unescape(
        re.fullmatch(r'<iframe [^<>]*srcdoc="([^"]*)"[^<>]*></iframe>', shown["text/html"])[1]
    )
    assert page.startswith("<!doctype html>") and "Did it fit?" in page and "<svg" in page
    assert shown["text/plain"].startswith("halomem report: 3 steps")


def test_another_thread_may_disable_in_the_middle_of_a_step(machine):
    def job():
        model, results = machine.mlp(6), []
        for layer in range(60):
            if_enabled(halomem.enable, machine.budget)
            thread = threading.Thread(target=if_enabled, args=[halomem.disable])
            hook = model[layer % 6].register_forward_hook(lambda *_, it=thread: it.start())
            model(machine.batch()).square().mean().backward()
            thread.join()
            hook.remove()
            results.append(model[0][0].weight.grad.clone())
        return results

    machine.like_stock(job, moves=False)
