"""The report of the job in this process."""

import functools
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from halomem import _native, _notices, _ranks
from halomem._messages import tell
from halomem._native import HalomemError, Settings
from halomem._report import content, files, page, text
from halomem._report.figures import Data

# A shell script that waits for a line from the job. If the pipe closes without one, the job has
# died, and the script runs the rescue command.
_STAND_BY = 'read -r _ || exec "$@"'


@dataclass
class Request:
    """A report that is due when the job ends."""

    # None if the recording is only for a plan.
    output: Path | None
    trace: Path
    # Where the trace goes if the user asked for none.
    spare: Path


class Report(Data):
    """The data of a report, which a notebook shows as its page."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/html": page.render_inline(self), "text/plain": text.render(self)}


# When `halomem run` began. It is set only in the processes that the run has started.
run_began: float | None = None

_request: Request | None = None
_stand_in: "subprocess.Popen[bytes] | None" = None


def prepare(
    settings: Settings, output: str | PathLike[str] | None, *, is_for_plan: bool
) -> tuple[Settings, Request | None]:
    """Settings that record what a report to `output`, or the one asked for earlier, needs."""
    path = _request.output if _request else None
    if output is not None:
        path = Path(output).absolute()
        files.check(path)
        files.check(_own(path))
    files.check_trace(settings.trace, path)
    if settings.trace and _is_of_this_run(settings.trace):
        settings = _native.with_trace(settings, f"{settings.trace}.pid{os.getpid()}")
    if path is None and not is_for_plan:
        return settings, None
    name = f"halomem-{secrets.token_hex(8)}.trace"
    spare = _request.spare if _request else Path(tempfile.gettempdir(), name)
    settings, trace = _native.with_recording(settings, spare)
    return settings, Request(path, trace, spare)


def begin(request: Request | None) -> None:
    """Start the process that writes the report if the job is killed, as by the OOM killer."""
    global _request, _stand_in
    if request is None:
        return
    _dismiss()
    _request = request
    if _ranks.is_bystander():
        return
    paths = [request.trace, request.spare, *([_own(request.output)] if request.output else [])]
    rescue = [sys.executable, "-m", "halomem._report.rescue", *map(str, paths)]
    _stand_in = subprocess.Popen(
        ["/bin/sh", "-c", _STAND_BY, "sh", *rescue],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def follow_rank() -> None:
    """Restart the rescue process once the rank is known, since the report's name includes it."""
    begin(_request)


def report(device: int, output: str | PathLike[str] | None) -> Report:
    path = None if output is None else Path(output)
    if path:
        files.check(path)
    stats, trace = _native.stats(device), _native.flush_trace(device)
    data = content.build(trace, stats, json.loads(_native.curve(device)) if trace else None)
    if path and files.is_timeline(path):
        files.write_timeline(path, trace)
    elif path:
        files.write(path, data)
    return Report(data)


def finish() -> None:
    if _request is None:
        return
    is_lost = False
    try:
        if _request.output and not _ranks.is_bystander():
            is_lost = not _write_all(_own(_request.output))
    finally:
        _dismiss()
        if not is_lost:
            remove_traces(_request.spare)


def _write_all(output: Path) -> bool:
    devices, is_written = _native.open_devices(), True
    if not devices:
        tell("there is nothing to report")
    for device in devices:
        path = files.tagged(output, f"gpu{device}") if devices[1:] else output
        try:
            stats = report(device, path)["stats"]
            if run_began and not stats["steps"] and not stats["recent"]:
                # This process did not train. Backdate its report, so that a later process of the
                # same run may overwrite it.
                os.utime(path, (run_began - 1, run_began - 1))
            _notices.say(f"the report is in {path}")
        except HalomemError as error:
            is_written = False
            tell(how_to_retry(error, _native.flush_trace(device), path))
    return is_written


def how_to_retry(error: HalomemError, trace: Path | None, output: Path) -> str:
    command = shlex.join(["halomem", "report", str(trace), "-o", output.name])
    return f"{error}. Its trace is kept, and this makes the report: {command}"


def remove_traces(spare: Path) -> None:
    """Delete the temporary trace, and those of ranks and other GPUs, whose names start the same."""
    for path in spare.parent.glob(f"{spare.name}*"):
        path.unlink(missing_ok=True)


def _own(output: Path) -> Path:
    tag = _ranks.file_tag()
    output = output if tag is None else files.tagged(output, tag)
    return files.tagged(output, f"pid{os.getpid()}") if _is_of_this_run(output) else output


@functools.cache
def _is_of_this_run(path: Path) -> bool:
    """Whether an earlier process of this `halomem run` wrote the file.

    That happens when a shell script trains and then evaluates, for example.
    """
    if run_began is None or not path.is_file():
        return False
    return path.stat().st_size > 0 and path.stat().st_mtime > run_began


def _dismiss() -> None:
    global _stand_in
    if _stand_in is not None:
        with suppress(BrokenPipeError):
            _stand_in.communicate(b"\n")
        _stand_in = None
