"""Starting, forking, interrupting and ending a job."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import halomem
import pytest
from jobs import TIMEOUT, WIDTH, finished, halomem_run, in_child
from torch.utils.data import DataLoader, TensorDataset

import torch

LOOP = """
    import sys, torch, halomem
    from datetime import timedelta

    x = torch.randn({rows}, 128, device="{device}", requires_grad=True)

    def forward():
        y = x
        for _ in range(40):
            y = y.sin()
        return y.sum()
"""


def loop(machine, rest):
    return LOOP.format(rows=machine.rows, device=machine.device) + rest


def collate(items):
    """Runs in a worker, and uses the hooks and the allocator there."""
    x = torch.stack([item[0] for item in items]).requires_grad_()
    return x.sin().sin().detach()


@pytest.mark.quick
def test_a_data_loader_with_forked_workers(machine):
    def job():
        model, data = machine.mlp(), TensorDataset(torch.randn(1024, WIDTH))
        options = {"num_workers": 2, "pin_memory": machine.device == "cuda", "collate_fn": collate}

        def loss_of(_):
            # The workers start while copies are in flight.
            loss = model(machine.batch()).sum()
            for rows in DataLoader(data, 256, multiprocessing_context="fork", **options):
                loss = loss + model(rows.to(machine.device, non_blocking=True)).sum()
            return loss

        return machine.train(model, 3, loss_of)

    machine.like_stock(job)


def test_ctrl_c_ends_the_job_and_prints_the_summary(machine, tmp_path):
    rest = """
    forward().backward()
    print("training", flush=True)
    while True:
        forward().backward()
    """
    command = machine.command(tmp_path, loop(machine, rest), "--budget", machine.budget)

    def listen():
        """A shell's background job inherits an ignored SIGINT."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=listen, **pipes) as job:
        try:
            assert job.stdout.readline() == "training\n"
            job.send_signal(signal.SIGINT)
            errors = job.communicate(timeout=TIMEOUT)[1]
        finally:
            job.kill()
    assert job.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in errors and " in use, " in errors


@pytest.mark.quick
def test_exit_with_copies_in_flight(machine, tmp_path):
    rest = """
    forward().backward()
    halomem._native.delay_copies(0, timedelta(milliseconds=30), timedelta())
    loss = forward()
    sys.exit(7)
    """
    job = finished(machine.command(tmp_path, loop(machine, rest), "--budget", machine.budget))
    assert job.returncode == 7, job.stderr
    for part in ("peak", "moved", "stalls", "hottest  train.py:10"):
        assert part in job.stderr


def test_the_script_gets_its_arguments_folder_and_environment(tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 3")
    source = """
    import json, os, sys
    assert "torch" not in sys.modules
    os.environ["OMP_NUM_THREADS"] = "1"
    import neighbour, torch, halomem
    policy = halomem.stats()["policy"]
    print(json.dumps([__name__, sys.argv[1:], neighbour.VALUE, torch.get_num_threads(), policy]))
    """
    arguments = ["--budget", "x y", "--", "-h", ""]
    job = finished([*halomem_run(tmp_path, source, "--policy", "lru"), *arguments])
    assert json.loads(job.stdout) == ["__main__", arguments, 3, 1, "lru"], job.stderr


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("pass", 0),
        ("raise SystemExit(3)", 3),
        ("1 / 0", 1),
        ("def", 1),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM),
    ],
)
def test_a_script_ends_as_it_does_under_python(tmp_path, source, status):
    command = halomem_run(tmp_path, source)
    ours, pythons = finished(command), finished([sys.executable, command[-1]])
    assert (ours.returncode, ours.stderr) == (status, pythons.stderr)


def test_main_outlives_the_scripts_last_line(tmp_path):
    source = """
    import atexit, pickle
    class Checkpoint: ...
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Checkpoint()))).__name__))
    """
    assert finished(halomem_run(tmp_path, source)).stdout == "Checkpoint\n"


def test_a_module_runs_too():
    job = finished(
        [sys.executable, "-m", "halomem", "run", "-m", "json.tool", "--compact"], input="[1, 2]"
    )
    assert job.stdout == "[1,2]\n"


def test_flags_override_the_script_and_the_environment_overrides_the_file(tmp_path):
    config = tmp_path / "halomem.toml"
    config.write_text("policy.name = 'lru'\ntiers.hbm.budget = '1MiB'\ntiers.host.budget = '1MiB'")
    source = """
    import halomem
    halomem.enable(budget="3MiB", host_budget="5MiB")
    stats = halomem.stats()
    print(stats["policy"], stats["fast"]["budget"] >> 20, stats["slow"]["budget"] >> 20)
    """
    command = halomem_run(
        tmp_path, source, "--backend", "cpu", "--config", config, "--budget", "4m"
    )
    job = finished(command, env={**os.environ, "HALOMEM_BUDGET": "2MiB", "HALOMEM_POLICY": "halo"})
    assert job.stdout == "halo 4 5\n", job.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--policy", "hallo"], 'unknown policy "hallo"; the nearest is "halo"'),
        (["--budget", "lots"], '"lots" is not a size'),
        (["--budget", "500TiB"], "the budget of 500.00 TiB is more than the"),
        (["--config", "missing.toml"], "missing.toml: can't read"),
        (["missing.py"], "there is no file 'missing.py'"),
    ],
)
def test_a_bad_flag_gets_one_line(machine, tmp_path, flags, message):
    job = finished(machine.command(tmp_path, "import torch; print('ran')", *flags))
    assert (job.returncode, job.stdout, job.stderr.count("\n")) == (2, "", 1)
    assert job.stderr.startswith(f"halomem: {message}")


def test_stats_before_enable():
    with pytest.raises(halomem.HalomemError, match="not enabled"):
        halomem.stats()


def test_topology():
    command = [sys.executable, "-m", "halomem", "topology"]
    topology = json.loads(finished([*command, "--json"]).stdout)
    assert len(topology["gpus"]) == torch.cuda.device_count()
    assert 0 < topology["host"]["available_bytes"] < topology["host"]["total_bytes"]
    assert ("both tiers are DRAM" in finished(command).stdout) == (not topology["gpus"])


def test_topology_gives_the_node_that_the_kernel_has_for_the_gpu(gpu):
    def card():
        it = torch.cuda.get_device_properties(0)
        return it.name, f"{it.pci_domain_id:04x}:{it.pci_bus_id:02x}:{it.pci_device_id:02x}.0"

    name, address = in_child(card)
    file = Path("/sys/bus/pci/devices", address, "numa_node")
    node = int(file.read_text()) if file.exists() else -1
    shown = json.loads(finished([sys.executable, "-m", "halomem", "topology", "--json"]).stdout)
    assert shown["gpus"][0]["name"] == name
    assert shown["gpus"][0]["numa_node"] == (None if node < 0 else node)
