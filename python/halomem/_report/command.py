"""`halomem report`. It needs neither PyTorch nor a GPU."""

import argparse
from pathlib import Path

from halomem import _traces
from halomem._report import content, files, text


def add(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    report = commands.add_parser(
        "report",
        help="say from a trace whether the job fit, at what cost, and what to change",
        description="Report on a trace of halomem, PyTorch, Umpire or RMM, or a lifetimes CSV.",
        allow_abbrev=False,
    )
    report.set_defaults(action=lambda options: run(options.trace, options.output, options.device))
    add = report.add_argument
    add("trace", metavar="TRACE", type=Path, help="the file, whose format is told by its content")
    add("-o", dest="output", metavar="FILE", type=Path, help=f"{files.SUFFIXES} (default: print)")
    _traces.add_device(report)


def run(trace: Path, output: Path | None, device: int | None = None) -> None:
    if output is None:
        text.show(text.render(content.build(trace, device=device)))
        return
    files.check(output)
    if files.is_timeline(output):
        files.write_timeline(output, trace, device)
    else:
        files.write(output, content.build(trace, device=device))
