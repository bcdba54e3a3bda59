"""What a job is told while it runs, and as a signal ends it."""

import os
import re
import signal
import sys

import pytest
from jobs import finished, halomem_run
from stacks import HALOMEM, launch, torchrun_options

LOOP = """
    import os, sys, torch
    from torch import nn

    torch.set_num_threads(1)
    {before}
    model = nn.Sequential(*[nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(12)])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for step in {steps}:
        model(torch.randn(1024, 128)).square().mean().backward()  # the line
        optimizer.step()
        optimizer.zero_grad()
    print("the loop has ended", file=sys.stderr)
    {after}
"""
LINE = "train.py:10"


def run(folder, *flags, before="", steps="range(8)", after="", arguments=()):
    source = LOOP.format(before=before, steps=steps, after=after)
    return finished([*halomem_run(folder, source, "--backend", "cpu", *flags), *arguments])


def told_while_running(result):
    assert result.returncode == 0, result.stderr
    return result.stderr.partition("the loop has ended")[0].splitlines()


def test_a_healthy_job_gets_two_lines(tmp_path):
    start, settled = told_while_running(run(tmp_path, "--budget", "5MiB"))
    assert re.fullmatch(r"halomem: running on the CPU.*policy halo.*budget of 5.00 MiB\.", start)
    need = re.fullmatch(r"halomem: at step 5: unaided.* ([\d.]+) MiB\. Each step .*%.*", settled)
    # Thirteen saved tensors of half a MiB, the weights and their state, and four more in backward.
    assert float(need[1]) == pytest.approx(6.5 + 1.5 + 2, abs=0.05)


def test_a_flag_after_the_script_is_the_scripts_and_the_start_line_says_so(tmp_path):
    result = run(tmp_path, after="print(sys.argv[1:])", arguments=["--budget", "5MiB"])
    start, settled = told_while_running(result)
    assert result.stdout == "['--budget', '5MiB']\n"
    assert "the default budget" in start and "after the script's name" in start
    assert settled.endswith("It fits, and nothing moves.")


def test_a_job_that_goes_on_spilling_gets_one_warning(tmp_path):
    _, _, warning = told_while_running(run(tmp_path, "--budget", "1MiB", steps="range(14)"))
    assert f"The tensors come from {LINE} " in warning and f"used most at {LINE} " in warning
    assert "One operator needs 1.50 MiB at once" in warning and "raise --budget" in warning


def test_the_lines_go_through_logging_and_can_be_silenced(tmp_path):
    configure = "import logging; logging.basicConfig(format='%(name)s %(levelname)s')"
    lines = told_while_running(run(tmp_path, "--budget", "1MiB", before=configure))
    assert lines == ["halomem INFO", "halomem INFO", "halomem WARNING"]
    silence = "import logging; logging.getLogger('halomem').setLevel(logging.ERROR)"
    assert told_while_running(run(tmp_path, "--budget", "1MiB", before=silence)) == []
    quiet = run(tmp_path, "--budget", "1MiB", "--quiet", "--report", tmp_path / "job.txt")
    assert quiet.stderr == "the loop has ended\n" and (tmp_path / "job.txt").exists()


def test_a_progress_bar_is_cleared_for_each_line(tmp_path):
    result = run(tmp_path, "--budget", "1MiB", before="import tqdm", steps="tqdm.trange(8)")
    # Reading has turned each carriage return into a line's end.
    ours = [line for line in told_while_running(result) if "halomem" in line]
    assert len(ours) == 3 and all(line.startswith("halomem: ") for line in ours)


def test_a_group_is_told_once_whichever_rank_spills(tmp_path):
    join = "torch.distributed.init_process_group('gloo')"
    leave = "torch.distributed.barrier(); torch.distributed.destroy_process_group()"
    source = LOOP.format(before=join, steps="range(8)", after=leave)
    source = source.replace("1024", "1024 if os.environ['RANK'] > '0' else 16")
    *_, script = halomem_run(tmp_path, source)
    torchrun = ("-m", "torch.distributed.run", *torchrun_options(3))
    errors = launch("cpu", *HALOMEM, "--budget", "1MiB", *torchrun, script).errors
    assert re.findall(r"(?m)^halomem: rank (\d) of 3: (?:running on|at step 5)", errors) == [
        "0",
        "0",
    ]
    assert re.findall(r"(?m)^halomem: rank (\d) of 3: each step works", errors) in (["1"], ["2"])


def test_sigterm_gets_the_summary_and_ends_the_job_where_it_is(tmp_path):
    after = """
    import signal, multiprocessing, time
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start(); child.terminate(); child.join(); print(child.exitcode, flush=True)
    os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)
    """
    result = run(tmp_path, "--budget", "5MiB", "--report", tmp_path / "job.txt", after=after)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "-15\n")
    assert result.stderr.count("halomem: 8 steps under policy halo") == 1
    assert (tmp_path / "job.txt").read_text().startswith("halomem report: 8 steps")


def test_sigterm_gets_the_summary_once_the_script_has_taken_its_handler_away(tmp_path):
    before = "import signal, time; signal.signal(15, signal.signal(15, lambda *_: sys.exit(7)))"
    result = run(tmp_path, before=before, after="os.kill(os.getpid(), 15); time.sleep(60)")
    assert result.returncode == -15 and result.stderr.count("halomem: 8 steps under") == 1


def test_the_scripts_own_handler_of_sigterm_has_its_way(tmp_path):
    before = "import signal; signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"
    result = run(tmp_path, before=before, after="os.kill(os.getpid(), signal.SIGTERM)")
    assert result.returncode == 7 and result.stderr.count("halomem: 8 steps under") == 1


SHELL = "set -e\n{python} -c 'import torch'\n{python} train.py \"$@\"\n"


@pytest.mark.parametrize("command", ["python train.py", "./train.sh", "bash train.sh", "plain.sh"])
def test_any_command_runs_its_python_under_the_budget(tmp_path, command):
    halomem_run(tmp_path, LOOP.format(before="", steps="range(2)", after="exit(int(sys.argv[1]))"))
    (tmp_path / "plain.sh").write_text(SHELL.format(python="python"))
    (tmp_path / "train.sh").write_text("#!/bin/sh\n" + SHELL.format(python="python"))
    (tmp_path / "train.sh").chmod(0o755)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    line = [*HALOMEM, "--backend", "cpu", "--budget", "5MiB", "--report", "job.txt"]
    result = finished(
        [*line, *command.split(), "3"], cwd=tmp_path, env={**os.environ, "PATH": path}
    )
    assert result.returncode == 3 and "with a budget of 5.00 MiB" in result.stderr
    assert (tmp_path / "job.txt").read_text().startswith("halomem report: 2 steps")


def test_a_shell_scripts_jobs_and_ranks_each_keep_their_files(tmp_path):
    halomem_run(tmp_path, LOOP.format(before="", steps="range(2)", after=""))
    torchrun = " ".join(map(str, ["-m", "torch.distributed.run", *torchrun_options(2)]))
    lines = [f"{sys.executable} {launcher} train.py" for launcher in ("", "", torchrun)]
    (tmp_path / "all.sh").write_text("\n".join(lines))
    flags = ("--budget", "5MiB", "--report", "job.txt", "--trace", "job.trace")
    job = launch("cpu", *HALOMEM, *flags, "all.sh", cwd=tmp_path)
    assert job.summaries == ["", "", "rank 0 of 2", "rank 1 of 2"]
    names = {re.sub(r"pid\d+", "pid", file.name) for file in tmp_path.glob("job*")}
    tags = ("", ".pid", ".rank0", ".rank1")
    assert names == {name for tag in tags for name in (f"job{tag}.txt", f"job.trace{tag}")}


def test_a_spill_is_blamed_on_the_host_tier_if_that_is_full(tmp_path):
    source = """
        import halomem, torch
        weights = [torch.ones(1 << 18) for _ in range(8)]
        for step in range(8):
            for weight in weights:
                weight.add_(1)
            halomem.step()
    """
    flags = "--backend", "cpu", "--budget", "4.5MiB", "--host-budget", "4.5MiB"
    result = finished(halomem_run(tmp_path, source, *flags))
    assert result.returncode == 0, result.stderr
    assert "The host tier is nearly full" in result.stderr and "--host-budget" in result.stderr
