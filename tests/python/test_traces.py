"""Recording real jobs, and the commands that read their traces."""

import json
import os
import pickle
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import finished, halomem_run

DATA = Path(__file__).parents[1] / "data"
JOB = """
    import os, signal, sys, torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    batch = int(os.environ["BATCH"])
    layers = [nn.Conv1d(16, 64, 3), nn.BatchNorm1d(64), nn.TransformerEncoderLayer(128, 2, 256)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(5):
        loss = model(torch.randn(batch, 16, 130)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 2 and "CRASH" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
    print(loss.item())
"""


def halomem(*arguments, **options):
    return finished([sys.executable, "-m", "halomem", *map(str, arguments)], **options)


def data(*arguments):
    result = halomem(*arguments, "--json")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def run(folder, *flags, **variables):
    command = halomem_run(folder, JOB, "--backend", "cpu", *flags)
    return finished(command, env={**os.environ, "BATCH": "4", **variables})


def test_each_rank_of_slurms_has_its_own_trace(tmp_path):
    trace = tmp_path / "trace"
    result = run(tmp_path, "--trace", trace, SLURM_PROCID="1", SLURM_STEP_NUM_TASKS="2")
    assert result.returncode == 0, result.stderr
    assert not trace.exists() and len(data("replay", f"{trace}.rank1")["steps"]) == 5


def test_a_job_is_recorded_replayed_and_learnt_from(tmp_path):
    whole, cut, model = tmp_path / "whole", tmp_path / "cut", tmp_path / "model"
    traced = run(tmp_path, "--trace", whole)
    crashed = run(tmp_path, "--trace", cut, BATCH="7", CRASH="1", RANK="1", WORLD_SIZE="2")
    assert (traced.returncode, crashed.returncode) == (0, -signal.SIGKILL), traced.stderr
    cut = tmp_path / "cut.rank1"
    assert b"train.py:8 <module>" in whole.read_bytes()

    outcome, rest = data("replay", whole), data("replay", cut)
    assert (len(outcome["steps"]), outcome["notes"], outcome["bytes_moved"]) == (5, [], 0)
    assert len(rest["steps"]) == 3 and "did not end in order" in rest["notes"][0]
    tight = data("replay", whole, "--budget", "70%", "--policy", "lru")
    assert tight["peak_reserved_bytes"] <= 0.7 * tight["peak_live_bytes"]
    assert tight["bytes_moved"] > 0 and tight["simulated_seconds"] > outcome["simulated_seconds"]

    # Stacks are the same in another process, with another batch size.
    scores = data("train", cut, whole, "-o", model)
    assert scores["is_held_out"] and scores["forest"]["found"] > 60
    assert scores["forest"]["f1"] == scores["stack_table"]["f1"] == 1
    assert sum(scores["importance"].values()) == pytest.approx(1)
    assert run(tmp_path, "--model", model).stdout == traced.stdout


def test_replay_needs_no_torch_and_writes_a_table_and_curves(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    curves = tmp_path / "out.ult"
    flags = ["--pool", "quickpool", "--first-block", "1KiB", "--ult", curves]
    result = halomem("replay", DATA / "umpire.replay", *flags, cwd=tmp_path)
    assert "peak live       384 B\npeak reserved   1.00 KiB\n" in result.stdout
    assert curves.read_text().startswith("# quickpool current_size\n0 128\n1 384\n2 256\n")


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "halomem", "replay", DATA / "rmm.log"]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert b"#] 6 of 6 events" in os.read(ours, 1000)


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_each_protocol_of_pickle_is_read_and_none_runs_code(tmp_path, protocol):
    class Creates:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    snapshot, file = pickle.loads((DATA / "snapshot.pickle").read_bytes()), tmp_path / "snapshot"
    file.write_bytes(pickle.dumps(snapshot, protocol))
    assert data("replay", file)["peak_live_bytes"] == 43000
    file.write_bytes(pickle.dumps({**snapshot, "more": Creates()}, protocol))
    assert "would call code" in halomem("replay", file).stderr
    assert not (tmp_path / "made").exists()


GIB = 1 << 30


def frames(*names):
    return [{"filename": "a/train.py", "line": line, "name": name} for line, name in names]


def event(action, address, size, stack=(), **more):
    return {"action": action, "addr": address, "size": size, "frames": frames(*stack), **more}


def snapshot(path, *histories, segments=()):
    path.write_bytes(pickle.dumps({"segments": list(segments), "device_traces": list(histories)}))
    return path


def test_a_snapshot_shows_the_gpu_that_ran_out_of_memory(tmp_path):
    busy = [event("alloc", 4096 * (at + 1), GIB) for at in range(8)]
    failure = event("oom", 0, 3 * GIB, [(9, "forward")], device_free=GIB)
    full = [event("alloc", 1, 78 * GIB), failure]
    file = snapshot(tmp_path / "s", busy, full, [], [event("alloc", 1, 79 * GIB)])
    outcome = data("replay", file)
    assert outcome["peak_live_bytes"] == 78 * GIB
    assert outcome["notes"][0].endswith("cuda:0 8.00 GiB, cuda:1 78.00 GiB, cuda:3 79.00 GiB")
    failed = "a request for 3.00 GiB at train.py:9 forward failed"
    assert outcome["notes"][1] == f"cuda:1 ran out of memory: {failed}, with 1.00 GiB free"
    text = " ".join(halomem("report", file).stdout.split())
    assert f"Fit The job ran out of memory on cuda:1, where {failed}." in text

    assert data("replay", file, "--device", "cuda:0")["peak_live_bytes"] == 8 * GIB
    text = halomem("report", file, "--device", 3).stdout
    assert "objects on cuda:3" in text and "cuda:1 ran out of memory" in text
    assert "only on cuda:0, cuda:1, cuda:3" in halomem("replay", file, "--device", 2).stderr
    calm = snapshot(tmp_path / "calm", busy, full[:1])
    assert data("replay", calm)["peak_live_bytes"] == 78 * GIB


def test_a_snapshot_with_no_history_has_no_lifetimes(tmp_path):
    blocks = [{"size": 512, "state": "active_allocated"} for _ in range(10)]
    file = snapshot(tmp_path / "s", segments=[{"address": 4096, "blocks": blocks}])
    assert data("replay", file)["prediction"] is None
    for name in ("r.json", "r.html"):
        assert halomem("report", file, "-o", tmp_path / name).returncode == 0
    assert json.loads((tmp_path / "r.json").read_text())["trace"]["peak_by_kind"] == {
        "unknown": 5120
    }
    page = (tmp_path / "r.html").read_text()
    assert "it has no lifetimes" in page and "real lifetime" not in page and "Mean life" not in page


def training_history(steps):
    """Twenty weights, then steps that keep gradients until the next. The first makes state."""
    history, addresses, gradients = [], iter(range(1, 10**6)), []

    def make(size, *stack):
        history.append(event("alloc", address := next(addresses), size, stack))
        return address

    def free(*all_of_them):
        history.extend(event("free_requested", address, 0) for address in all_of_them)

    for layer in range(20):
        make(1000 + layer, (1, "__init__"), (50, "main"))
    for step in range(steps):
        saved = [make(64 * (step + 1), (2, "forward"), (51, "main"))]
        free(*gradients)
        saved += [make(128 * (step + 1), (3, "forward"), (51, "main")) for _ in range(20)]
        gradients = [make(1000 + layer) for layer in range(20)]
        free(*saved)
        for layer in range(20):
            if step == 0:
                make(1000 + layer, (4, "_init_group"), (52, "main"))
            free(make(1000 << layer, (5, "adam"), (52, "main")))
    return history


def test_steps_and_stacks_tell_the_permanent_objects_of_a_snapshot(tmp_path):
    outcome = data("replay", snapshot(tmp_path / "s", training_history(5)))
    assert len(outcome["steps"]) == 5 and "5 were found from its period" in outcome["notes"][0]
    assert [outcome["prediction"][key] for key in ("found", "missed", "false_alarms")] == [40, 0, 1]


HUGE = {
    "empty lists": (b"\x80\x04", b"]", 60, "mass of tiny values"),
    "batches of None": (b"\x80\x04]", b"(" + b"N" * 1000 + b"e", 60, "mass of tiny values"),
    "commas": (b"lower,upper,size\n", b",", 100, ":2: a row is at most 1.00 MiB"),
    "junk": (b"", b"junk \xff\n", 1900, ":1: the format is unknown"),
    "junk after a brace": (b"{", b"junk ", 1900, ":1: a line of an Umpire trace is at most"),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_bad_file_is_refused_within_little_memory(tmp_path, name):
    start, unit, megabytes, said = HUGE[name]
    with (file := tmp_path / "huge").open("wb") as out:
        out.write(start + unit * (5 * 10**6 // len(unit)))
        out.truncate(megabytes * 10**6)
    limit = 400 << 20
    result = halomem(
        "replay", file, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and said in result.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("replay missing", "missing: can't read the trace"),
        ("replay script.py", "script.py:1: the format is unknown"),
        ("replay t.csv --pool quick", 'the nearest is "quickpool"'),
        ("report t.csv --device 1", "only a PyTorch snapshot has devices"),
        ("replay t.csv --link-speed 0", "a speed must be above 0"),
        ("replay t.csv --model t.csv", "no model from `halomem train`"),
        ("replay t.csv --ult t.csv", "not overwritten"),
        ("replay t.csv --budget 1MiB --config small.toml", "Tried to allocate"),
        ("train t.csv -o t.csv", "not overwritten"),
        ("run --trace script.py script.py", "not overwritten"),
        ("run --trace nowhere/t script.py", "can't write the trace"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(tmp_path, arguments, said):
    files = {
        "t.csv": (DATA / "lifetimes.csv").read_text(),
        "script.py": "print('ran')",
        "small.toml": "tiers.host.budget = '4KiB'",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = halomem(*arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert said in result.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files
