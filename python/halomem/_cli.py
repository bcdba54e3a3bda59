"""The `halomem` command."""

import argparse
import json
import os
import runpy
import signal
import sys
from importlib.metadata import EntryPoint, version
from pathlib import Path
from types import ModuleType, TracebackType
from typing import NoReturn

from halomem import _children, _commands, _native, _plan, _ranks, _session, _traces
from halomem._messages import tell
from halomem._native import HalomemError, Settings
from halomem._report import command as report_command
from halomem._report import files as report_files

_SETTINGS = ("budget", "policy", "config", "host_budget", "backend", "trace", "model")
# The flags that go to the session but are not arguments of `Settings`.
_OTHERS = ("report", "quiet", "plan")
_FEWEST_STEPS = 4


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.command == "topology":
        text, data = _native.topology()
        print(json.dumps(data, indent=2) if options.json else text.rstrip())
        return
    if options.command not in ("run", "plan"):
        try:
            options.action(options)
        except HalomemError as error:
            _fail(str(error))
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        return
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        _fail(f"name the script to run, as in `halomem {options.command} train.py`")
    given = {name: getattr(options, name, None) for name in (*_SETTINGS, *_OTHERS)}
    _session.flags = {name: value for name, value in given.items() if value is not None}
    if _session.flags.get("plan", _plan.DEFAULT_STEPS) < _FEWEST_STEPS:
        _fail(f"a plan takes at least {_FEWEST_STEPS} steps")
    try:
        entry_point = _prepare(command, is_module=options.module)
    except HalomemError as error:
        _fail(str(error))
    _run(command, entry_point, is_module=options.module)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="halomem", description="Train a PyTorch model that is too big for the GPU, unchanged."
    )
    parser.add_argument("--version", action="version", version=f"halomem {version('halomem')}")
    commands = parser.add_subparsers(dest="command", required=True)

    run = _add_job(commands, "run", "run a script under a memory budget")
    run.add_argument("--policy", metavar="NAME", help=", ".join(_native.policies()))
    run.add_argument("--trace", metavar="FILE", help="record a trace, for `halomem replay`")
    run.add_argument("--model", metavar="FILE", help="a model of lifetimes from `halomem train`")
    plan = _add_job(commands, "plan", "run a few steps, and forecast the speed at each budget")
    plan.add_argument(
        "--steps",
        dest="plan",
        metavar="COUNT",
        type=int,
        default=_plan.DEFAULT_STEPS,
        help="after which to stop (default: %(default)s)",
    )

    report_command.add(commands)
    _traces.add_commands(commands)

    topology = commands.add_parser("topology", help="show the memory that this machine has")
    topology.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _add_job(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]", name: str, purpose: str
) -> argparse.ArgumentParser:
    usage = f"halomem {name} [OPTIONS] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]"
    job = commands.add_parser(name, help=purpose, usage=usage, allow_abbrev=False)
    job.add_argument("--budget", metavar="SIZE", help="like 24GiB or 80%% (default: what is free)")
    job.add_argument("--config", metavar="FILE", help="a TOML file, which flags override")
    job.add_argument("--host-budget", metavar="SIZE", help="the most host memory to use")
    job.add_argument("--backend", metavar="NAME", help="auto (the default), cuda or cpu")
    job.add_argument("--report", metavar="FILE", help=f"write a report: {report_files.SUFFIXES}")
    job.add_argument("--quiet", action="store_const", const=True, help="print only errors")
    job.add_argument("-m", dest="module", action="store_true", help="run a module, like python -m")
    job.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    return job


def _prepare(command: list[str], *, is_module: bool) -> EntryPoint | None:
    """Check the flags and pass them on. A program that is not Python takes this process over."""
    script = command[0]
    found = None if is_module else _commands.find(command)
    is_launcher = isinstance(found, list) or _children.is_launcher(script)
    flags = _session.flags
    settings = Settings(**{name: flags[name] for name in _SETTINGS if name in flags})
    if "report" in flags:
        report_files.check(Path(flags["report"]))
    report_files.check_trace(settings.trace, flags.get("report"))
    # Skip this for a launcher: the check leaves an empty file, and the ranks write to other names.
    if not is_launcher:
        _native.check_trace(settings)
    for name in flags.keys() & {"config", "trace", "model", "report"}:
        # The script may change directory before it imports PyTorch.
        flags[name] = os.path.abspath(flags[name])
    _ranks.is_nested = False
    _children.pass_on(from_launcher=is_launcher)
    if isinstance(found, list):
        _commands.become(found)
    if not is_launcher:
        _children.enable_with_torch()
    return found


def _run(command: list[str], entry_point: EntryPoint | None, *, is_module: bool) -> None:
    """Run the script in this process, so that signals and the exit status are its own."""
    script = command[0]
    sys.argv = command
    if entry_point is not None:
        sys.exit(entry_point.load()())
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    # Not `runpy.run_path`, which would remove the script's `__main__` module before its threads and
    # exit handlers are done.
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


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace


def _fail(message: str) -> NoReturn:
    tell(message)
    sys.exit(2)
