"""The messages that a running job logs: its start, its settled plan, and warnings of spills."""

import errno
import logging
import os
import socket
import sys
from contextlib import AbstractContextManager, nullcontext

from halomem import _native, _ranks
from halomem._report.units import size

logger = logging.getLogger("halomem")

# A hint to append to the start line when the budget is the default. None if the user set a budget.
_default: str | None = None
_announced: set[int] = set()
# A socket used as a lock. The first rank to warn binds it, and the machine's others stay silent.
_speaker: socket.socket | None = None


class _Fallback(logging.Handler):
    """Writes to standard error, unless the script has handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self] and sys.stderr:
            sys.stderr.write(f"halomem: {record.getMessage()}\n")


logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def start_over(*, has_budget: bool) -> None:
    """Make the next `flush` log each device's start line, even if it was logged before."""
    global _default
    is_misplaced = any(it.partition("=")[0] == "--budget" for it in sys.argv[1:])
    hint = " The --budget after the script's name is the script's." if is_misplaced else ""
    _default = None if has_budget else hint
    _announced.clear()


def flush(*, tells_settled: bool = True) -> None:
    """Log what is new."""
    for device in _native.open_devices():
        if device not in _announced and not _ranks.is_bystander():
            _announced.add(device)
            inform(_start_line(device))
        for is_warning, text in _native.take_notices(device):
            if is_warning:
                _warn(_prefix(device) + text)
            elif tells_settled:
                inform(_prefix(device) + text)


def inform(text: str) -> None:
    rank = _ranks.rank()
    if rank is None or rank[0] == 0:
        say(text)


def say(text: str) -> None:
    """Log `text` on every rank, whereas `inform` logs only on rank 0."""
    _log(logging.INFO, text)


def _start_line(device: int) -> str:
    stats = _native.stats(device)
    budget = size(stats["fast"]["budget"])
    which = (
        f"a budget of {budget}" if _default is None else f"the default budget, the free {budget}"
    )
    return (
        f"{_prefix(device)}running on {stats['hardware']}, under policy {stats['policy']}, "
        f"with {which}.{_default or ''}"
    )


def _prefix(device: int) -> str:
    parts = [_ranks.name(), f"GPU {device}" if _native.open_devices()[1:] else None]
    return "".join(f"{part}: " for part in parts if part)


def _warn(text: str) -> None:
    global _speaker
    if _ranks.rank() is not None and _speaker is None:
        group = [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT")]
        name = f"\0halomem-{os.getuid()}-{group[1] or os.getppid()}-{group[0]}"[:100]
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(name)
        except OSError as error:
            claim.close()
            if error.errno == errno.EADDRINUSE:
                return
        _speaker = claim
    _log(logging.WARNING, text)


def _log(level: int, text: str) -> None:
    if logger.isEnabledFor(level):
        with _bars_cleared():
            logger.log(level, "%s", text)


def _bars_cleared() -> AbstractContextManager[object]:
    bar = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return bar.external_write_mode(sys.stderr) if bar and bar._instances else nullcontext()
