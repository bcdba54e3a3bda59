"""Writing a report in the format that its file's suffix names."""

import json
import os
from os import PathLike
from pathlib import Path

from halomem import _native
from halomem._native import HalomemError
from halomem._report import page, text
from halomem._report.figures import Data

SUFFIXES = ".html, .txt, .json, or .perfetto for a timeline"
_FORMATS = {
    ".html": "html",
    ".htm": "html",
    ".txt": "text",
    ".json": "json",
    ".perfetto": "timeline",
}
_STARTS = (page.START, text.START, '{"halomem_report"', '{"halomem_timeline"')


def is_timeline(path: Path) -> bool:
    return _format(path) == "timeline"


def _format(path: Path) -> str:
    name = path.name.lower()
    if name.endswith(".perfetto.json"):
        return "timeline"
    if (found := _FORMATS.get(Path(name).suffix)) is None:
        raise HalomemError(f"{path}: a report's name ends in {SUFFIXES}")
    return found


def tagged(path: Path, tag: str) -> Path:
    """`job.html` as `job.TAG.html`."""
    end = (
        len(".perfetto.json") if path.name.lower().endswith(".perfetto.json") else len(path.suffix)
    )
    return path.with_name(f"{path.name[:-end]}.{tag}{path.name[-end:]}")


def check(path: Path) -> None:
    """Fail now if `path` can't take a report, and not once the job has run."""
    _format(path)
    try:
        if path.is_file():
            with path.open("r+b") as file:
                start = file.read(64).decode(errors="replace")
            if start and not start.startswith(_STARTS):
                raise HalomemError(f"{path}: this file is not a report, so it is not overwritten")
        elif path.is_symlink() and not path.exists():
            raise HalomemError(f"{path}: can't write the report: this link leads nowhere")
        elif path.is_dir():
            raise HalomemError(f"{path}: can't write the report: this is a folder")
        elif not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise HalomemError(
                f"{path}: can't write the report: its folder is missing or read-only"
            )
    except OSError as error:
        raise HalomemError(f"{path}: can't write the report: {error.strerror}") from error


def check_trace(trace: Path | None, report: str | PathLike[str] | None) -> None:
    if trace is None:
        return
    if trace.is_symlink() and not trace.exists():
        raise HalomemError(f"{trace}: can't write the trace: this link leads nowhere")
    if report is not None and os.path.realpath(report) == os.path.realpath(trace):
        raise HalomemError(f"{trace}: the trace and the report need a file each")


def write(path: Path, report: Data) -> None:
    render = {"html": page.render, "text": text.render, "json": _json}[_format(path)]
    _replace(path, render(report))


def write_timeline(path: Path, trace: Path | None, device: int | None = None) -> None:
    if trace is None:
        raise HalomemError(f"{path}: a timeline needs a recording: use --report or --trace")
    _replace(path, _native.timeline(trace, device))


def _json(report: Data) -> str:
    return json.dumps(report) + "\n"


def _replace(path: Path, content: str) -> None:
    check(path)
    try:
        path.write_text(content, "utf-8")
    except OSError as error:
        raise HalomemError(f"{path}: can't write the report: {error.strerror}") from error
