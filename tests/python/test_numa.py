"""Training on a chain of NUMA nodes. One node stands for both tiers, so it runs on any machine."""

import ctypes
import json
import sys

import halomem
import pytest
from jobs import Machine, finished, halomem_run, in_child

import torch

HALOMEM = [sys.executable, "-m", "halomem"]
TRAIN = """
    import torch
    model = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU())
                                  for _ in range(8)])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(6):
        model(torch.randn(1024, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def topology():
    return json.loads(finished([*HALOMEM, "topology", "--json"]).stdout)


@pytest.fixture
def config(tmp_path, topology):
    mbind = 237
    if ctypes.CDLL(None).syscall(mbind, *[ctypes.c_long(0)] * 6):
        pytest.skip("this machine has no NUMA calls")
    nodes = [node["id"] for node in topology["nodes"] if node["allowed"] and node["bandwidth"]]
    assert nodes
    path = tmp_path / "numa.toml"
    path.write_text(f"tiers.hbm.nodes = {nodes[:1]}\ntiers.host.nodes = {nodes[:1]}\n")
    return path


@pytest.mark.parametrize("policy", ["halo", "lru", lambda gaps: [gap["size"] for gap in gaps]])
def test_results_equal_stock(config, policy):
    cpu = Machine("cpu")
    stats = cpu.like_stock(
        lambda: cpu.train(cpu.mlp(), steps=5), moves=False, config=config, policy=policy
    )
    assert stats["numa"]["nodes"] and stats["slow"]["used"]["high_water"] > 0


def test_no_address_changes_and_a_planned_step_does_not_spill(config):
    def job():
        cpu = Machine("cpu")
        halomem.enable(cpu.budget, config=config, backend="cpu")
        model = cpu.mlp()
        optimizer = torch.optim.AdamW(model.parameters())
        addresses, spilled = [p.data_ptr() for p in model.parameters()], [0]
        while len(spilled) < 3 or spilled[-1] > spilled[-2]:
            assert len(spilled) < 200, spilled
            model(cpu.batch()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            spilled.append(halomem.stats()["bytes_spilled"])
        return spilled[1] > 0 and addresses == [p.data_ptr() for p in model.parameters()]

    assert in_child(job)


def test_a_node_that_does_not_exist_is_refused_before_training(tmp_path, topology):
    (tmp_path / "a.toml").write_text("[tiers.hbm]\nnodes = [999]\n")
    flags = ["--backend", "cpu", "--config", tmp_path / "a.toml"]
    result = finished(halomem_run(tmp_path, "import torch; print('ran')", *flags))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "a.toml:2: tiers.hbm.nodes: there is no node 999" in result.stderr
    assert ("this machine has" in result.stderr) == bool(topology["nodes"])


def test_a_kernel_without_numa_says_so_and_lists_the_samplers(tmp_path, monkeypatch):
    monkeypatch.setenv("HALOMEM_FSROOT", str(tmp_path))
    lines = finished([*HALOMEM, "topology"]).stdout.splitlines()
    assert lines[-1].endswith("(this kernel shows no NUMA nodes).")
    samplers = [line.split()[1] for line in lines if line.startswith("sampler")]
    assert samplers == ["hardware", "referenced", "faults"]


def test_in_a_replay_halo_beats_filling_hbm_first(tmp_path):
    trace = tmp_path / "run.trace"
    recorded = finished(halomem_run(tmp_path, TRAIN, "--backend", "cpu", "--trace", trace))
    assert recorded.returncode == 0, recorded.stderr

    def last_step(policy):
        model = ["--fast-speed", "700GB/s", "--slow-speed", "250GB/s", "--link-speed", "5GB/s"]
        flags = ["--pool", "numa", "--budget", "30%", "--policy", policy, "--json", *model]
        outcome = json.loads(finished([*HALOMEM, "replay", trace, *flags]).stdout)
        return outcome["steps"][-1]["simulated_seconds"]

    assert last_step("halo") * 1.2 < last_step("prefer-fast")
