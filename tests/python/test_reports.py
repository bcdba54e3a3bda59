"""Reports of real jobs and of imported traces, in each format."""

import html
import json
import os
import random
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import halomem
import pytest
from jobs import finished, halomem_run, in_child

import torch

DATA = Path(__file__).parents[1] / "data"
# A file name, and so the name of a site.
ODD = "<img src=x onerror=alert(1)>&amp;\"'\x1b[2J\u202e<!--.py"
JOB = f"""
    import os, signal, torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(12)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    forward = eval(compile("lambda batch: model(batch)", {ODD!r}, "eval"))
    os.chdir("/")
    for step in range(4):
        forward(torch.randn(1024, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if os.environ.get("END") in ("gone", "gone, killed"):
        os.rmdir(os.environ["GONE"])
    if os.environ.get("END") in ("killed", "gone, killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ.get("END") == "full":
        kept = [torch.empty(1 << 20) for _ in range(1000)]
"""


def command(*arguments, **options):
    return finished([sys.executable, "-m", "halomem", *map(str, arguments)], **options)


def run(folder, *flags, **variables):
    (folder / "tmp").mkdir()
    line = halomem_run(folder, JOB, "--backend", "cpu", "--budget", "6MiB", *flags)
    result = finished(line, cwd=folder, env={**os.environ, "TMPDIR": folder / "tmp", **variables})
    assert not list((folder / "tmp").glob("halomem*")), "a temporary trace was left"
    return result


def written(trace, path):
    result = command("report", trace, "-o", path)
    assert (result.returncode, result.stderr) == (0, "")
    return path.read_text("utf-8")


def total(report, *prefixes):
    moves = report["trace"]["moves"]
    return sum(flow["bytes"] for cause, flow in moves.items() if cause.startswith(prefixes))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    result = run(folder, "--report", "job.json", "--trace", "job.trace")
    assert result.returncode == 0, result.stderr
    return folder / "job.trace", json.loads((folder / "job.json").read_text())


def test_the_analysis_agrees_with_the_runtime(recorded):
    _, report = recorded
    trace, stats = report["trace"], report["stats"]
    assert report["answer"]["verdict"] in ("moved", "spilled") and trace["step_count"] == 4
    for prefix, key in [("written", "written_back"), ("fetched", "fetched"), ("spill", "spilled")]:
        assert total(report, prefix) == pytest.approx(stats[f"bytes_{key}"], rel=0.001)
    peak = trace["peak_live_bytes"]
    assert sum(trace["peak_by_kind"].values()) == peak > stats["fast"]["budget"]
    assert sum(site["bytes_at_peak"] for site in trace["sites"]) == peak
    assert trace["peak_by_kind"]["parameter"] == 12 * 128 * 128 * 4
    fast, slow, _ = (max(map(sum, place)) for place in zip(*trace["window"]["memory"], strict=True))
    assert slow > 0 and 0.5 * stats["fast"]["budget"] < fast <= stats["fast"]["budget"]

    curve = trace["simulated"]
    budgets = [point["budget_bytes"] for point in curve["points"]]
    assert budgets == sorted(budgets, reverse=True) and curve["nearly_free_bytes"] in budgets
    assert curve["points"][0]["speed"] == 1 and not curve["is_whole"]


def test_a_trace_keeps_the_forecast(recorded, tmp_path):
    trace, report = recorded
    later = json.loads(written(trace, tmp_path / "later.json"))["trace"]["simulated"]
    assert len(later["points"]) == len(report["trace"]["simulated"]["points"]) > 3


def test_a_running_job_reports_with_and_without_a_recording(machine, tmp_path):
    def job(**settings):
        halomem.enable(machine.budget, backend=machine.device, **settings)
        torch.set_num_threads(1)
        machine.train(machine.mlp(), steps=6)
        if not settings:
            with pytest.raises(halomem.HalomemError, match="needs a recording"):
                halomem.report(tmp_path / "now.perfetto")
        halomem.report(tmp_path / "now.txt")
        return halomem.report(tmp_path / "now.html")

    bare = in_child(job)
    assert bare["trace"] is None and bare["lacks"][0].startswith("Nothing was recorded")
    assert bare["answer"]["verdict"] == "moved"
    assert all("Copy out" in (tmp_path / name).read_text() for name in ("now.txt", "now.html"))

    # Over so slow a link, tensors are rebuilt.
    (config := tmp_path / "halomem.toml").write_text('policy.halo.link = "1MB"')
    full = in_child(lambda: job(report=tmp_path / "end.txt", config=config))
    assert full["trace"]["step_count"] == 6 and not full["trace"]["notes"]
    assert not full["trace"]["has_bound_state"]
    assert full["trace"]["peak_by_kind"]["state"] == 2 * 12 * 128 * 128 * 4
    assert total(full, "rebuilt") == full["stats"]["bytes_recomputed"] > 0


def test_a_job_that_runs_out_of_memory_leaves_its_report(tmp_path):
    result = run(tmp_path, "--report", "job.json", "--host-budget", "64MiB", END="full")
    assert result.returncode == 1 and "Tried to allocate" in result.stderr
    report = json.loads((tmp_path / "job.json").read_text())
    assert report["answer"]["verdict"] == "out_of_memory"
    assert "--host-budget" in report["answer"]["changes"][0]
    assert (
        report["trace"]["window"]["step"] is None and total(report, "written_on_demand") > 32 << 20
    )


def test_filling_every_tier_leaves_a_report_on_each_device(machine, tmp_path):
    source = f"""
        import torch
        kept = [torch.empty(1 << 20, device="{machine.device}") for _ in range(1000)]
    """
    flags = ("--budget", "64MiB", "--host-budget", "64MiB", "--report", tmp_path / "job.json")
    result = finished(machine.command(tmp_path, source, *flags))
    assert result.returncode == 1 and "Tried to allocate" in result.stderr
    assert json.loads((tmp_path / "job.json").read_text())["answer"]["verdict"] == "out_of_memory"


def test_a_killed_rank_leaves_its_report(tmp_path):
    result = run(tmp_path, "--report", "job.txt", END="killed", RANK="1", WORLD_SIZE="2")
    assert result.returncode == -signal.SIGKILL
    text = (tmp_path / "job.rank1.txt").read_text()
    assert text.startswith("halomem report: 4 steps") and "had not ended in order" in text


@pytest.mark.parametrize("end", ["gone", "gone, killed"])
def test_a_report_that_cannot_be_written_leaves_its_trace_and_a_command(tmp_path, end):
    (gone := tmp_path / "results").mkdir()
    line = halomem_run(tmp_path, JOB, "--backend", "cpu", "--report", gone / "job.txt")
    variables = {"TMPDIR": tmp_path, "END": end, "GONE": gone}
    errors = finished(line, env={**os.environ, **variables}).stderr
    retry = re.search("folder is missing.*this makes the report: halomem (.*)", errors)[1]
    assert command(*shlex.split(retry), cwd=tmp_path).returncode == 0
    assert (tmp_path / "job.txt").read_text().startswith("halomem report: 4 steps")


def test_names_stay_text(recorded, tmp_path):
    trace, report = recorded
    assert any(site["name"].startswith(ODD) for site in report["trace"]["sites"])
    printed = command("report", trace).stdout
    assert "<img src=x" in printed and printed.replace("\n", "").isprintable()
    assert "<img" not in written(trace, tmp_path / "job.html")


def test_the_timeline_has_steps_objects_moves_and_counters(recorded, tmp_path):
    trace, report = recorded
    events = json.loads(written(trace, tmp_path / "job.perfetto"))["traceEvents"]
    of = {phase: [event for event in events if event["ph"] == phase] for phase in "XbeiC"}
    assert [event["name"] for event in of["X"]] == [f"step {number}" for number in (1, 2, 3, 4)]
    assert len(of["b"]) == report["trace"]["objects"]
    assert all(begin["ts"] <= end["ts"] for begin, end in zip(of["b"], of["e"], strict=True))
    assert sum(event["args"]["bytes"] for event in of["i"]) == total(report, "")
    assert {"fast tier", "host tier"} <= {event["name"] for event in of["C"]}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium: apt install chromium")
def test_the_page_sorts_and_filters_in_chromium(recorded, tmp_path):
    page = tmp_path / "job.html"
    user = """<script>
        const rows = () => [...document.querySelectorAll("#sites tbody tr:not([hidden])")];
        const objects = () => rows().map((row) => +row.cells[4].dataset.value);
        const seen = {}, button = document.querySelectorAll("#sites th button")[4];
        button.click(); seen.falling = objects();
        button.click(); seen.rising = objects();
        filter.value = "<IMG activation"; filter.dispatchEvent(new Event("input"));
        seen.lines = rows().map((row) => row.cells[0].textContent);
        seen.charts = [...document.querySelectorAll("svg")].map((svg) => svg.getBBox().height);
        seen.loaded = document.querySelectorAll("img, [src], [href]").length;
        document.title = JSON.stringify(seen);
    </script>"""
    page.write_text(written(recorded[0], page) + user, "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}/profile"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    dom = finished(["chromium", *flags, *offline, "--dump-dom", page.as_uri()]).stdout
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))

    counts = sorted(site["objects"] for site in recorded[1]["trace"]["sites"])
    assert seen["rising"] == seen["falling"][::-1] == counts
    assert set(seen["lines"]) == {re.sub("[\x1b\u202e]", "\ufffd", ODD) + ":1"}
    assert len(seen["charts"]) >= 5 and min(seen["charts"]) > 20 and seen["loaded"] == 0


@pytest.mark.parametrize("name", ["lifetimes.csv", "rmm.log", "snapshot.pickle", "umpire.replay"])
def test_an_imported_trace_says_what_it_lacks_and_needs_no_torch(tmp_path, name):
    (tmp_path / "torch.py").write_text("raise ImportError")
    printed = command("report", DATA / name, cwd=tmp_path).stdout
    assert "no budget to fit in" in printed and "The format has no tiers" in printed
    assert "Objects over" in written(DATA / name, tmp_path / "out.html")


def test_the_page_of_a_long_trace_is_small(tmp_path):
    numbers, trace = random.Random(0), tmp_path / "long.csv"
    rows = (
        f"{at},{at + numbers.randint(1, 9999)},{numbers.randint(1, 10**6)}" for at in range(10**5)
    )
    trace.write_text("lower,upper,size\n" + "\n".join(rows))
    page = written(trace, tmp_path / "long.html")
    assert "200 of 100,000 objects" in page and len(page) < 10**6


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("report missing", "missing: can't read the trace"),
        ("report t.csv -o t.pdf", "a report's name ends in .html"),
        ("report t.csv -o notes.txt", "not overwritten"),
        ("run --report script.py script.py", "a report's name ends in"),
        ("run --report nowhere/r.html script.py", "can't write the report"),
        ("run --report r.json --trace ./r.json script.py", "need a file each"),
        ("run --report link.html script.py", "this link leads nowhere"),
        ("run --trace link.html script.py", "this link leads nowhere"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(tmp_path, arguments, said):
    files = {"t.csv": "lower,upper,size\n0,1,8", "script.py": "print('ran')", "notes.txt": "mine"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "link.html").symlink_to("nowhere/r.html")
    result = command(*arguments.split(), cwd=tmp_path)
    (tmp_path / "link.html").unlink()
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert said in result.stderr
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files
