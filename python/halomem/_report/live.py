"""The report of the job in this process."""

import secrets
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from halomem import _native, _ranks
from halomem._messages import tell
from halomem._native import HalomemError, Settings
from halomem._report import content, files

# It waits for a line. If the pipe closes without one, the job has died.
_STAND_BY = 'read -r _ || exec "$@"'


@dataclass
class Request:
    """A report that is due when the job ends."""

    output: Path
    trace: Path
    # Where the trace goes if the user asked for none.
    spare: Path


_request: Request | None = None
_stand_in: "subprocess.Popen[bytes] | None" = None


def prepare(
    settings: Settings, output: str | PathLike[str] | None
) -> tuple[Settings, Request | None]:
    """Settings that record what a report to `output`, or the one asked for earlier, needs."""
    if output is not None:
        path = Path(output).absolute()
        files.check(path)
        files.check(_own(path))
    elif _request is not None:
        path = _request.output
    else:
        return settings, None
    name = f"halomem-{secrets.token_hex(8)}.trace"
    spare = _request.spare if _request else Path(tempfile.gettempdir(), name)
    settings, trace = _native.with_recording(settings, spare)
    return settings, Request(path, trace, spare)


def begin(request: Request | None) -> None:
    """Start the process that writes the report if this one is killed, as for want of memory."""
    global _request, _stand_in
    if request is None:
        return
    _dismiss()
    _request = request
    if _ranks.is_bystander():
        return
    paths = [request.trace, _own(request.output), request.spare]
    rescue = [sys.executable, "-m", "halomem._report.rescue", *map(str, paths)]
    _stand_in = subprocess.Popen(
        ["/bin/sh", "-c", _STAND_BY, "sh", *rescue],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def follow_rank() -> None:
    """The report's name has the rank in it, which some processes learn late."""
    begin(_request)


def report(device: int, output: str | PathLike[str] | None) -> content.Data:
    path = None if output is None else Path(output)
    if path:
        files.check(path)
    stats, trace = _native.stats(device), _native.flush_trace(device)
    data = content.build(trace, stats)
    if path and files.is_timeline(path):
        files.write_timeline(path, trace)
    elif path:
        files.write(path, data)
    return data


def finish() -> None:
    if _request is None:
        return
    output, devices = _own(_request.output), _native.open_devices()
    try:
        if _ranks.is_bystander():
            return
        for device in devices:
            path = files.tagged(output, f"gpu{device}") if devices[1:] else output
            report(device, path)
            tell(f"the report is in {path}")
        if not devices:
            tell("there is nothing to report")
    except HalomemError as error:
        tell(error)
    finally:
        _dismiss()
        remove_traces(_request.spare)


def remove_traces(spare: Path) -> None:
    """Ranks and further GPUs add to its name."""
    for path in spare.parent.glob(f"{spare.name}*"):
        path.unlink(missing_ok=True)


def _own(output: Path) -> Path:
    tag = _ranks.file_tag()
    return output if tag is None else files.tagged(output, tag)


def _dismiss() -> None:
    global _stand_in
    if _stand_in is not None:
        with suppress(BrokenPipeError):
            _stand_in.communicate(b"\n")
        _stand_in = None
