"""Running whole command lines, launchers included, and seeing what each rank did."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jobs import TIMEOUT

EXAMPLES = Path(__file__).parents[2] / "examples"
PROBE = Path(__file__).with_name("probe")
PYTHON = (sys.executable,)
HALOMEM = (*PYTHON, "-m", "halomem", "run")


@dataclass
class Job:
    status: int
    output: str
    errors: str
    # For each rank that trained, the hashes after each step, and halomem's statistics or None.
    steps: list
    stats: list

    @property
    def losses(self):
        return [float(loss) for loss in re.findall(r"\bloss(?:': ')? ?([\d.]+)", self.output)]

    @property
    def summaries(self):
        """Who printed one: "rank 0 of 2", say, or "" for a lone process."""
        lines = r"^halomem: (?:(.*): )?(?:\d+ (?:steps|passes) under|this process allocated no)"
        return sorted(re.findall(lines, self.errors, re.MULTILINE))


def ranks_on(device):
    return 1 if device == "cuda" else 2


def torchrun_options(ranks):
    rendezvous = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0")
    return (*rendezvous, "--local-addr", "127.0.0.1", "--nproc-per-node", ranks)


def launch(device, *command, check=True, cwd=None, **variables):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PROBE), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_DETERMINISTIC": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Trainer would spread one process over all the GPUs.
        "CUDA_VISIBLE_DEVICES": _first_gpu() if device == "cuda" else "",
        **{name: str(value) for name, value in variables.items()},
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder:
        environment["PROBE_FOLDER"] = folder
        options = {"env": environment, "cwd": cwd, "start_new_session": True, **pipes}
        with subprocess.Popen(list(map(str, command)), **options) as process:
            try:
                output, errors = process.communicate(timeout=TIMEOUT)
            finally:
                # Not SIGKILL: torchrun has to end its ranks, which have sessions of their own.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
        ranks = [json.loads(file.read_text()) for file in sorted(Path(folder).iterdir())]
    assert process.returncode == 0 or not check, errors
    steps, stats = ([rank[key] for rank in ranks] for key in ("steps", "stats"))
    return Job(process.returncode, output, errors, steps, stats)


@functools.cache
def stock(device, *command):
    job = launch(device, *command)
    assert job.steps and not any(job.stats)
    return job


def assert_like(job, reference, *, moved=()):
    """Each rank has the reference's bits, kept its budget, and moved these kinds of tensor."""
    assert job.steps == reference.steps, job.errors
    assert job.losses == reference.losses and job.losses
    for stats in job.stats:
        assert stats is not None, "a rank ran untiered"
        assert stats["fast"]["reserved"]["high_water"] <= stats["fast"]["budget"]
        assert stats["bytes_moved"] + stats["bytes_recomputed"] > 0, "the budget forced nothing"
        for kind in moved:
            sites = [site for site in stats["sites"] if site["name"].endswith(f"({kind})")]
            assert any(site["bytes_moved"] for site in sites), f"no {kind} moved"


def _first_gpu():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
