"""However the ranks are started, each one is tiered or the user is told what to type."""

import json
import os
import socket
import subprocess
import sys
import textwrap

import halomem
import pytest
from jobs import MIB, TIMEOUT, finished, halomem_run
from stacks import HALOMEM, PYTHON, launch, ranks_on, torchrun_options

GIB = 1 << 30
BOTH = ["rank 0 of 2", "rank 1 of 2"]
# It has no optimizer, whose imports would double the time that each process takes.
TRAIN = """
    import json, os, sys, torch, halomem
    from torch import distributed

    def train(name):
        gpu = torch.cuda.is_available()
        y = torch.ones(1 << (23 if gpu else 18), device="cuda" if gpu else "cpu").requires_grad_()
        for _ in range(16):
            y = y.sin()
        y.sum().backward()
        with open(f"{name}.stats", "w") as file:
            json.dump(halomem.stats(), file)

    def rank(index, count):
        store = distributed.FileStore("store", count)
        distributed.init_process_group("gloo", store=store, rank=index, world_size=count)
        train(index)
        distributed.barrier()
        distributed.destroy_process_group()
"""
BY_LAUNCHER = """
    train(os.environ.get("RANK", 0))
"""
BY_ITSELF = """
    if __name__ == "__main__":
        torch.multiprocessing.start_processes(rank, (2,), 2, start_method=sys.argv[1])
"""


def script(folder, rest):
    (folder / "train.py").write_text(textwrap.dedent(TRAIN) + textwrap.dedent(rest))
    return folder / "train.py"


def tiered(folder, budget=8 * MIB):
    """The statistics of those that trained, who must all have moved something to keep `budget`."""
    found = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("*.stats"))}
    for stats in found.values():
        assert stats["fast"]["budget"] == budget and stats["bytes_moved"] > 0
    return found


def names(folder, pattern):
    return sorted(file.name for file in folder.glob(pattern))


@pytest.mark.parametrize("order", ["halomem first", "torchrun first"])
def test_torchrun_by_either_order(machine, tmp_path, order):
    ranks, budget = ranks_on(machine.device), 8 * MIB * machine.scale
    flags = ("--budget", budget, "--host-budget", "2GiB", "--report", "job.json", "--trace", "job")
    options = torchrun_options(ranks)
    if order == "halomem first":
        command = (*HALOMEM, *flags, "torchrun", *options)
    else:
        command = (*PYTHON, "-m", "torch.distributed.run", *options, "-m", "halomem", "run", *flags)
    job = launch(machine.device, *command, script(tmp_path, BY_LAUNCHER), cwd=tmp_path)
    shares = [stats["slow"]["budget"] for stats in tiered(tmp_path, budget).values()]
    assert shares == [2 * GIB // ranks] * ranks
    assert job.summaries == (BOTH if ranks == 2 else [""])
    tags = [".rank0", ".rank1"] if ranks == 2 else [""]
    assert names(tmp_path, "job*") == [f"job{tag}{end}" for tag in tags for end in ("", ".json")]


def test_accelerate_launch(machine, tmp_path):
    budget = 8 * MIB * machine.scale
    command = (*HALOMEM, "--budget", budget, "--report", "job.json", "accelerate", "launch")
    arguments = ("--num_processes", 1, script(tmp_path, BY_LAUNCHER))
    job = launch(machine.device, *command, *arguments, cwd=tmp_path, HF_HOME=tmp_path)
    assert list(tiered(tmp_path, budget)) == ["0"] and job.summaries == [""]
    assert json.loads((tmp_path / "job.json").read_text())["stats"]["bytes_moved"] > 0


def test_ranks_that_the_script_spawns(tmp_path):
    flags = ("--budget", "8MiB", "--host-budget", "64MiB", "--report", "job.txt")
    job = launch("cpu", *HALOMEM, *flags, script(tmp_path, BY_ITSELF), "spawn", cwd=tmp_path)
    assert [stats["slow"]["budget"] for stats in tiered(tmp_path).values()] == [32 * MIB] * 2
    assert job.summaries == ["", *BOTH]
    assert names(tmp_path, "job*") == ["job.rank0.txt", "job.rank1.txt"]


@pytest.mark.parametrize(
    ("flags", "first", "expected"),
    [
        (("--report", "job.txt"), "", "the report is in"),
        (("--trace", "job"), "resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))", "ends here"),
        (("--policy", "none"), "", "none"),
    ],
)
def test_no_other_rank_can_split_a_line(tmp_path, flags, first, expected):
    source = f"import resource, torch\ntorch.ones(1 << 18)\n{first}\ntorch.ones(1 << 18)"
    # Each write arrives as one packet.
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        command = halomem_run(tmp_path, source, "--backend", "cpu", *flags)
        unbuffered = {**os.environ, "PYTHONUNBUFFERED": "1"}
        subprocess.run(command, stderr=theirs, cwd=tmp_path, env=unbuffered, timeout=TIMEOUT)
        theirs.close()
        writes = [packet.decode() for packet in iter(lambda: ours.recv(MIB), b"")]
    assert expected in "".join(writes)
    assert all(write.endswith("\n") for write in writes), writes


def test_forked_ranks_are_refused(tmp_path):
    job = launch("cpu", *HALOMEM, script(tmp_path, BY_ITSELF), "fork", cwd=tmp_path, check=False)
    assert job.status == 1 and not tiered(tmp_path)
    assert "was forked" in job.errors and "'spawn'" in job.errors


def test_the_ranks_share_what_a_cgroup_has_left(tmp_path):
    group = tmp_path / "sys/fs/cgroup/job"
    group.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job\n")
    (group / "memory.max").write_text(str(16 * GIB))
    # A sixteenth is kept as a margin. The figure stands still, as for ranks that ask at once.
    (group / "memory.current").write_text(str(15 * GIB - 64 * MIB))
    rest = """
    kept = []
    try:
        while len(kept) < 200:
            kept.append(torch.empty(1 << 18))
    except torch.OutOfMemoryError as error:
        assert "the cgroup's memory limit" in str(error)
        os.write(1, b"%d " % halomem.stats()["slow"]["reserved"]["high_water"])
    """
    command = (*HALOMEM, "--budget", "8MiB", "torchrun", *torchrun_options(2))
    job = launch("cpu", *command, script(tmp_path, rest), HALOMEM_FSROOT=tmp_path)
    taken = [int(size) for size in job.output.split()]
    assert len(taken) == 2 and all(30 * MIB <= size <= 32 * MIB for size in taken)


def test_a_rank_that_learns_of_the_others_late_says_so(tmp_path):
    """As Lightning's first rank does: it makes its model, and then starts the others."""
    rest = """
    if __name__ == "__main__":
        torch.ones(1)
        other = torch.multiprocessing.get_context("spawn").Process(target=rank, args=(1, 2))
        other.start()
        rank(0, 2)
    """
    flags = ("--budget", "8MiB", "--host-budget", "64MiB", "--report", "job.txt")
    job = launch("cpu", *HALOMEM, *flags, script(tmp_path, rest), cwd=tmp_path)
    assert [stats["slow"]["budget"] >> 20 for stats in tiered(tmp_path).values()] == [64, 32]
    assert job.errors.count("Set LOCAL_WORLD_SIZE=2") == 1 and job.summaries == BOTH
    assert names(tmp_path, "job*") == ["job.rank0.txt", "job.rank1.txt"]


def test_a_ranks_workers_and_tools_do_not_pass_for_it(tmp_path):
    rest = """
    def is_tiered(_):
        torch.ones(1)
        return bool(halomem._native.open_devices())

    if __name__ == "__main__" and sys.argv[1:]:
        train("child")
    elif __name__ == "__main__":
        import subprocess
        options = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=is_tiered)
        assert list(torch.utils.data.DataLoader([0], **options)) == [False]
        subprocess.run([sys.executable, "-c", "import torch; torch.ones(1)"], check=True)
        with subprocess.Popen([sys.executable, __file__, "child"]) as child:
            print(child.pid)
        train("parent")
    """
    command = (*HALOMEM, "--budget", "8MiB", "--report", "job.txt", script(tmp_path, rest))
    (tmp_path / "tmp").mkdir()
    job = launch("cpu", *command, cwd=tmp_path, RANK=1, WORLD_SIZE=2, TMPDIR=tmp_path / "tmp")
    child = int(job.output)
    assert list(tiered(tmp_path)) == ["child", "parent"]
    assert job.summaries == [f"process {child}", "rank 1 of 2"]
    assert names(tmp_path, "job*") == [f"job.pid{child}.txt", "job.rank1.txt"]
    assert not names(tmp_path, "tmp/halomem*")


def test_a_child_keeps_its_path_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("VALUE = 3")
    source = """
    import subprocess, sys
    child = "import sys, sitecustomize as own; print(own.VALUE, sys.path, 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", child])
    """
    path = os.pathsep.join([str(tmp_path / "site"), os.path.dirname(halomem.__path__[0])])
    command, environment = halomem_run(tmp_path, source), {**os.environ, "PYTHONPATH": path}
    ours, pythons = (finished(c, env=environment) for c in (command, [*PYTHON, command[-1]]))
    assert (ours.stdout, ours.stderr) == (pythons.stdout, "") and ours.stdout.startswith("3 [")


def test_a_child_that_has_pytorch_and_no_halomem_says_so(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch.py").touch()
    assert finished([*PYTHON, "-m", "venv", "--without-pip", tmp_path / "other"]).returncode == 0
    source = """
    import os, subprocess
    path = os.environ["PYTHONPATH"].split(os.pathsep)[0] + os.pathsep + "site"
    subprocess.run(["other/bin/python", "-c", "print('ran')"], env={"PYTHONPATH": path})
    """
    job = finished(halomem_run(tmp_path, source), cwd=tmp_path)
    assert job.stdout == "ran\n" and "other/bin/python runs without a budget" in job.stderr


def test_a_shell_script_may_replace_pythonpath_and_use_pytorch_before_it_trains(tmp_path):
    (tmp_path / "train.sh").write_text(
        f"""export PYTHONPATH=.
        {sys.executable} -c 'import torch; torch.ones(1)'
        {sys.executable} -c 'import torch, halomem; torch.ones(1); halomem.step()'
        """
    )
    flags = ["--backend", "cpu", "--budget", "8MiB", "--report", "job.json"]
    job = finished([*PYTHON, "-m", "halomem", "run", *flags, "train.sh"], cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    stats = json.loads((tmp_path / "job.json").read_text())["stats"]
    assert (stats["steps"], stats["fast"]["budget"]) == (1, 8 << 20)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("./launch", "can't run './launch': No such file"),
        (f"{sys.executable} -uI", "would run without a budget"),
        ("torchrum", "no such command"),
    ],
    ids=["interpreter", "isolated", "typo"],
)
def test_what_cannot_be_run_gets_one_line(tmp_path, command, message):
    (tmp_path / "launch").write_text("#!/nowhere/bash\ntorchrun train.py\n")
    (tmp_path / "launch").chmod(0o755)
    job = finished([*HALOMEM, *command.split(), "train.py"], cwd=tmp_path)
    assert (job.returncode, job.stderr.count("\n")) == (2, 1) and message in job.stderr


def test_a_bad_number_of_ranks_gets_one_line(tmp_path):
    environment = {**os.environ, "LOCAL_WORLD_SIZE": "0"}
    job = finished(halomem_run(tmp_path, "import torch"), env=environment)
    assert job.returncode == 2
    assert job.stderr == "halomem: LOCAL_WORLD_SIZE is '0', which is not a number of ranks\n"
