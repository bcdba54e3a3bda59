"""Each kind of verdict and advice, on a job where the truth is known."""

import json
import re
import sys

import halomem
import pytest
from jobs import COPIES_ONLY, MIB, REBUILDING, finished, halomem_run, in_child

import torch
from torch import nn


@pytest.fixture
def report_of(machine, tmp_path):
    def report(job, budget=machine.budget, **settings):
        def run():
            halomem.enable(budget, backend=machine.device, report=tmp_path / "job.txt", **settings)
            torch.set_num_threads(1)
            job()
            return halomem.report()

        return in_child(run)

    return report


def said(report):
    answer = report["answer"]
    return " ".join([answer["fit"], answer["cost"], *answer["changes"]])


def loop(model, batch, steps=8):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_job_that_fits(machine, report_of):
    report = report_of(lambda: loop(machine.mlp(), machine.batch), 8 * machine.budget)
    assert report["answer"]["verdict"] == "fit"
    assert report["answer"]["changes"][0] == "Nothing has to change."
    assert report["stats"]["bytes_needed"] == report["stats"]["fast"]["used"]["high_water"]


def test_a_spill_while_loading_is_no_reason_for_a_change(machine, report_of):
    def job():
        torch.ones(2 * machine.budget, dtype=torch.uint8, device=machine.device).sum()
        loop(machine.mlp(2), machine.batch)

    report = report_of(job)
    assert report["answer"]["verdict"] == "moved" and "only while it started" in said(report)
    assert report["answer"]["changes"][0] == "Nothing has to change."


@pytest.mark.parametrize(("steps_after", "when"), [(0, "after the last step"), (14, "in step 9")])
def test_a_late_spill_is_not_put_down_to_loading(machine, report_of, steps_after, when):
    def job():
        model = machine.mlp(2)
        loop(model, machine.batch)
        torch.ones(2 * machine.budget, dtype=torch.uint8, device=machine.device).sum()
        loop(model, machine.batch, steps_after)

    assert f"in host memory, most recently {when}." in said(report_of(job))


def test_tensors_from_before_a_pause_are_named_as_the_cause(heavy, report_of):
    def job():
        heavy.batch()
        halomem.disable()
        model = heavy.model(48)
        halomem.enable(heavy.budget)
        loop(model, heavy.batch)

    assert "halomem was not watching" in said(report_of(job, heavy.budget))


def test_a_loaded_checkpoint_moves_like_any_tensor(heavy, report_of, tmp_path):
    def job():
        model = heavy.model()
        torch.save(model.state_dict(), tmp_path / "saved.pt")
        model.load_state_dict(torch.load(tmp_path / "saved.pt"), assign=True)
        loop(model, heavy.batch)

    assert report_of(job, heavy.budget)["answer"]["verdict"] == "moved"


def test_optimizers_that_step_together_make_one_step(machine, report_of):
    def job():
        model = machine.mlp(3)
        optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in model]
        for _ in range(10):
            model(machine.batch()).mean().backward()
            for optimizer in optimizers:
                optimizer.step()

    # Only the first time round shows that they belong together.
    assert report_of(job)["stats"]["steps"] == 3 + 9


def test_tensors_that_are_stuck_in_host_memory_count_at_each_use(heavy, report_of):
    def job():
        model = heavy.model(48)
        for layer in model[:20]:
            layer[0].weight.data_ptr()
        loop(model.requires_grad_(False).append(heavy.model(1)), heavy.batch)

    report = report_of(job, heavy.budget)
    recent = report["stats"]["recent"]
    assert report["answer"]["verdict"] == "spilled"
    # Half of the budget of 24 weights may be fixed in fast memory.
    assert recent["bytes_spilled"] == 0 and recent["bytes_across_link"] >= 8 * heavy.weight
    assert "addresses were taken" in report["answer"]["changes"][0]
    assert re.fullmatch(r"test_verdicts.py:\d+ Linear", recent["crossing"]["line"])


def test_a_rule_is_named_as_the_cause(heavy, report_of, tmp_path):
    (config := tmp_path / "rule.toml").write_text('[[rules]]\nkind = "parameter"\ntier = "host"')
    report = report_of(lambda: loop(heavy.model(4), heavy.batch), heavy.budget, config=config)
    assert report["answer"]["verdict"] == "spilled" and "Remove the rule" in said(report)
    assert report["stats"]["recent"]["crossing"]["tensors"] == ["*.*.weight (parameter)"]


@pytest.mark.parametrize("kind", ["", 'kind = "activation"'])
def test_a_rule_that_fills_the_budget_is_named_as_the_cause(machine, report_of, tmp_path, kind):
    (config := tmp_path / "rule.toml").write_text(f'[[rules]]\ntier = "fast"\n{kind}')
    report = report_of(lambda: loop(machine.mlp(), machine.batch), config=config)
    assert report["answer"]["verdict"] == "spilled" and "Narrow those rules" in said(report)


def test_a_policy_that_never_evicts_is_named_as_the_cause(machine, report_of):
    report = report_of(lambda: loop(machine.mlp(), machine.batch), policy="prefer-fast")
    assert report["answer"]["verdict"] == "spilled" and "Use the policy halo" in said(report)


@pytest.mark.parametrize("policy", ["halo", "prefer-fast"])
@pytest.mark.parametrize("steps_after", [0, 1, 14])
def test_a_trace_shows_the_same_recent_steps_as_its_job(machine, report_of, policy, steps_after):
    def job():
        model = machine.mlp()
        loop(model, machine.batch)
        torch.ones(2 * machine.budget, dtype=torch.uint8, device=machine.device).sum()
        loop(model, machine.batch, steps_after)

    report = report_of(job, policy=policy, config=COPIES_ONLY)
    live, read = report["stats"]["recent"], report["trace"]["recent"]
    assert all(read[key] == live[key] for key in ["first", "last", "is_settled", "when_in_host"])
    for key in ["bytes_moved", "bytes_spilled"]:
        assert read[key] == pytest.approx(live[key], rel=0.001), key
    assert bool(read["crossing"]) == bool(live["crossing"]) == (policy == "prefer-fast")
    assert read["when_in_host"] and read["rebuild_seconds"] is None


def test_a_short_job_is_not_judged(machine, report_of):
    report = report_of(lambda: loop(machine.mlp(), machine.batch, 2))
    assert report["answer"]["changes"][0].startswith("Run at least five steps")


def test_nobody_is_told_to_raise_a_budget_that_is_the_whole_card(simulated, tmp_path):
    def job():
        _, total = torch.cuda.mem_get_info()
        for _ in range(6):
            torch.empty(total + 64 * MIB, dtype=torch.uint8, device="cuda")
            halomem.step()
        return dict(halomem.report())

    report, _ = simulated.run(job, budget=None)
    assert report["answer"]["verdict"] == "spilled" and "smaller batch" in said(report)
    assert "--budget" not in said(report)


def test_every_large_object_has_a_line_and_backwards_that_of_its_forward(machine, report_of):
    def job():
        weight = nn.Parameter(machine.batch())
        optimizer = torch.optim.AdamW([weight])
        for _ in range(3):
            wide = weight.repeat(1, 3)
            loss = wide.sin().sum()
            loss.backward()
            optimizer.step()

    sites = report_of(job, 8 * machine.budget)["trace"]["sites"]
    large = {(it["name"], it["kind"]): it["bytes_allocated"] // machine.activation for it in sites}
    line = f"test_verdicts.py:{job.__code__.co_firstlineno + 5}"
    # The gradient of `sin` is a cosine and a product, each as large as three weights.
    assert large[f"{line} (backward)", "temporary"] == 3 * 2 * 3
    assert large["(state)", "state"] == 2
    assert all(re.match(r"(test_verdicts|jobs).py|\(", it[0]) for it, size in large.items() if size)


@pytest.mark.parametrize("is_heavy", [False, True], ids=["activations", "state"])
def test_observing_changes_no_decision(machine, heavy, tmp_path, is_heavy):
    def job():
        if not is_heavy:
            return machine.train(machine.mlp(), 5)
        model = heavy.model(12)
        return heavy.train(model, torch.optim.AdamW(model.parameters()), 5)

    def decisions(**settings):
        # The default policy goes by times, which differ from run to run.
        budget = heavy.budget if is_heavy else machine.budget
        result, stats = machine.run(job, policy="lru", budget=budget, **settings)
        keys = ("bytes_written_back", "bytes_fetched", "bytes_on_demand", "bytes_spilled", "remaps")
        assert stats["bytes_moved"] > 0
        return result, [stats[key] for key in keys], stats["fast"]["reserved"]["high_water"]

    plain = decisions()
    assert (
        plain == decisions(report=tmp_path / "job.txt") == decisions(trace=tmp_path / "job.trace")
    )


def test_the_forecast_counts_on_rebuilding(machine, report_of):
    budget = 18 * machine.activation
    report = report_of(lambda: loop(machine.mlp(), machine.batch), budget, config=REBUILDING)
    points = report["trace"]["simulated"]["points"]
    (ours,) = (it for it in points if it["budget_bytes"] == report["stats"]["fast"]["capacity"])
    # Copies over this link would take a thousand times the step.
    assert ours["speed"] > 0.05 and ours["host_bytes"] == 0 and not ours["spills"], points


PLANNED = """
    import atexit, torch
    from torch import nn

    torch.set_num_threads(1)
    atexit.register(print, "saved a model")
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(24)]
    model = nn.Sequential(*blocks, nn.Linear(256, 768))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(10**6):
        model(torch.randn(512, 256)).tanh().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_plan_stops_the_job_and_its_budgets_hold(tmp_path):
    *_, script = halomem_run(tmp_path, PLANNED)
    command = [sys.executable, "-m", "halomem", "plan", "--backend", "cpu", "--report"]
    result = finished([*command, tmp_path / "plan.json", script])
    assert result.returncode == 0 and "saved a model" not in result.stdout, result.stderr
    assert re.search(r"(?m)^ +10.44 GiB  12 GiB +100% +0 B  #{30}$", result.stdout)
    report = json.loads((tmp_path / "plan.json").read_text())
    curve, need = report["trace"]["simulated"], report["stats"]["bytes_needed"]
    assert report["stats"]["steps"] == 6 and curve["is_whole"] and curve["link_is_measured"]
    # The backward of tanh has three tensors of 512 by 768.
    floor = curve["floor"]
    assert floor["bytes"] - floor["fixed_bytes"] == 3 * 512 * 768 * 4
    assert floor["fixed_bytes"] < MIB / 4 and floor["line"] == "train.py:11 (backward)"
    least = [it for it in curve["points"] if not it["spills"]][-1]
    assert floor["bytes"] < least["budget_bytes"] < need / 2

    def stats_at(budget):
        short = PLANNED.replace("10**6", "8")
        flags = ("--backend", "cpu", "--budget", budget, "--report", tmp_path / "run.json")
        assert finished(halomem_run(tmp_path, short, *flags)).returncode == 0
        return json.loads((tmp_path / "run.json").read_text())["stats"]

    assert stats_at(floor["bytes"] * 7 // 8)["recent"]["crossing"]
    assert not (tight := stats_at(least["budget_bytes"]))["recent"]["crossing"]
    assert tight["bytes_needed"] == pytest.approx(need, rel=0.05)


@pytest.mark.parametrize("trains", [True, False])
def test_a_plan_waits_for_training_if_there_is_an_optimizer(tmp_path, trains):
    evaluating = f"""
    optimizer = optimizer if {trains} else None
    with torch.no_grad():
        for _ in range(30):
            model(torch.randn(128, 256))
    for step in"""
    *_, script = halomem_run(tmp_path, PLANNED.replace("\n    for step in", evaluating))
    result = finished([sys.executable, "-m", "halomem", "plan", "--backend", "cpu", script])
    assert result.returncode == 0 and "Unaided" in result.stdout, result.stderr
    assert ("No optimizer stepped in these 6 passes" in result.stdout) != trains


def test_a_job_with_no_step_gets_no_plan(tmp_path):
    *_, script = halomem_run(tmp_path, "import torch; torch.ones(1 << 20)")
    result = finished([sys.executable, "-m", "halomem", "plan", "--backend", "cpu", script])
    assert result.stdout == "" and "there is no plan" in result.stderr
