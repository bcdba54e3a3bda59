"""The snippets of the manual run, on the CPU and with MiB for GiB, and its links lead somewhere."""

import os
import re
import sys
from pathlib import Path

import pytest
from halomem import _native
from jobs import finished

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPT = """
import torch

model = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(4)])
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(8):
    model(torch.randn(256, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def snippets(language):
    return [
        pytest.param(code.replace("GiB", "MiB"), id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(f"(?s)```{language}\n(.*?)```", page.read_text()))
    ]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "train.sh").write_text("python train.py")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "HALOMEM_BACKEND": "cpu", "OMP_NUM_THREADS": "1"}

    def run(*command):
        job = finished(command, cwd=tmp_path, env=environment)
        assert job.returncode == 0 and "running on the CPU" in job.stderr, job.stderr

    return run


@pytest.mark.parametrize("code", snippets("sh"))
def test_commands(run, code):
    run("bash", "-ec", code)


@pytest.mark.parametrize("code", snippets("python"))
def test_python(run, code):
    run("python", "-c", code + SCRIPT)


@pytest.mark.parametrize("code", snippets("toml"))
def test_settings(tmp_path, code):
    (tmp_path / "halomem.toml").write_text(code)
    assert _native.Settings(config=tmp_path / "halomem.toml").summary


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for link in re.findall(r"\]\((?!https:)(.*?)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall("(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings
            ]
