"""The `halomem` command."""

import argparse
import json
import os
import re
import runpy
import signal
import sys
from importlib.metadata import EntryPoint, entry_points, version
from pathlib import Path
from types import ModuleType, TracebackType
from typing import NoReturn

from halomem import _children, _native, _ranks, _session, _traces
from halomem._messages import tell
from halomem._native import HalomemError, Settings
from halomem._report import command as report_command
from halomem._report import files as report_files

_SETTINGS = ("budget", "policy", "config", "host_budget", "backend", "trace", "model", "report")
# These import PyTorch only to start the ranks, which are the job.
_LAUNCHERS = (
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.command == "topology":
        text, data = _native.topology()
        print(json.dumps(data, indent=2) if options.json else text.rstrip())
        return
    if options.command != "run":
        try:
            options.action(options)
        except HalomemError as error:
            _fail(str(error))
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        return
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        _fail("name the script to run, as in `halomem run train.py`")
    _session.flags = {
        name: value for name in _SETTINGS if (value := getattr(options, name)) is not None
    }
    _run(command, is_module=options.module)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="halomem", description="Train a PyTorch model that is too big for the GPU, unchanged."
    )
    parser.add_argument("--version", action="version", version=f"halomem {version('halomem')}")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run a Python script under a memory budget",
        usage="halomem run [OPTIONS] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    run.add_argument("--budget", metavar="SIZE", help="like 24GiB or 80%% (default: what is free)")
    run.add_argument("--policy", metavar="NAME", help=", ".join(_native.policies()))
    run.add_argument("--config", metavar="FILE", help="a TOML file, which flags override")
    run.add_argument("--host-budget", metavar="SIZE", help="the most host memory to use")
    run.add_argument("--backend", metavar="NAME", help="auto (the default), cuda or cpu")
    run.add_argument("--report", metavar="FILE", help=f"write a report: {report_files.SUFFIXES}")
    run.add_argument("--trace", metavar="FILE", help="record a trace, for `halomem replay`")
    run.add_argument("--model", metavar="FILE", help="a model of lifetimes from `halomem train`")
    run.add_argument("-m", dest="module", action="store_true", help="run a module, like python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")

    report_command.add(commands)
    _traces.add_commands(commands)

    topology = commands.add_parser("topology", help="show the memory that this machine has")
    topology.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _run(command: list[str], *, is_module: bool) -> None:
    """Run the script in this process, so that signals and the exit status are its own."""
    script = command[0]
    entry_point = None if is_module else _find(script)
    is_launcher = os.path.basename(script) in _LAUNCHERS
    try:
        flags = dict(_session.flags)
        if "report" in flags:
            report_files.check(Path(flags.pop("report")))
        settings = Settings(**flags)
        # The check leaves an empty file, and the ranks' files have other names.
        if not is_launcher:
            _native.check_trace(settings)
    except HalomemError as error:
        _fail(str(error))
    for name in _session.flags.keys() & {"config", "trace", "model", "report"}:
        # The script may change directory before it imports PyTorch.
        _session.flags[name] = os.path.abspath(_session.flags[name])
    _ranks.is_nested = False
    _children.pass_on(from_launcher=is_launcher)
    if not is_launcher:
        _children.enable_with_torch()
    sys.argv = command
    if entry_point is not None:
        sys.exit(entry_point.load()())
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    # `runpy.run_path` would take this module away again before threads and exit handlers are done.
    main_module = sys.modules["__main__"] = ModuleType("__main__")
    try:
        if is_module:
            runpy._run_module_as_main(script)  # type: ignore[attr-defined]
        else:
            main_module.__file__ = path = os.path.abspath(script)
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(main_module))
    except Exception as error:
        error.__traceback__ = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _find(script: str) -> EntryPoint | None:
    """None for a file of Python. Otherwise a command like `torchrun`, if this Python has it."""
    if os.path.basename(script).startswith("python") and not _is_python(script):
        _fail(f"{script!r} is no script; name the script alone, as in `halomem run train.py`")
    if not os.path.isfile(script):
        for entry_point in entry_points(group="console_scripts", name=script):
            return entry_point
        _fail(f"there is no file {script!r}, and no such command among this Python's packages")
    if not _is_python(script):
        _fail(
            f"{script!r} is not a Python script. If it starts one, put `halomem run` inside it: "
            "in place of `python`, or before `torchrun` or `accelerate launch`."
        )
    return None


def _is_python(script: str) -> bool:
    try:
        with open(script, "rb") as file:
            start = file.read(256)
    except (FileNotFoundError, IsADirectoryError):
        return False
    except OSError as error:
        _fail(f"can't read {script!r}: {error.strerror}")
    is_shell = script.endswith(".sh") or re.match(rb"#!.*\b(ba|da|z|k)?sh\b", start)
    # Where Python's path is long, pip's commands are both shell and Python.
    is_both = script.endswith(".py") or b"'''exec'" in start
    return not start.startswith(b"\x7fELF") and (is_both or not is_shell)


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace


def _fail(message: str) -> NoReturn:
    tell(message)
    sys.exit(2)
