"""What follows `halomem run`: a Python script, a package's command, or any other program."""

import itertools
import os
import re
import shutil
import signal
from importlib.metadata import EntryPoint, entry_points
from typing import NoReturn

from halomem._native import HalomemError


def find(command: list[str]) -> EntryPoint | list[str] | None:
    """Decide how to run `command`.

    Returns None for a Python file and the entry point for a package's command, both of which run in
    this process. For any other program it returns the command line to execute.
    """
    name = command[0]
    if not os.path.isfile(name):
        for entry_point in entry_points(group="console_scripts", name=name):
            return entry_point
        if shutil.which(name) is None:
            raise HalomemError(f"there is no file {name!r}, and no such command")
        program = command
    elif _is_python(name):
        return None
    elif os.access(name, os.X_OK) and _start_of(name).startswith((b"#!", b"\x7fELF")):
        program = [name if os.sep in name else os.path.join(os.curdir, name), *command[1:]]
    else:
        program = ["bash", *command]
    options = itertools.takewhile(lambda it: it.startswith("-"), command[1:])
    if os.path.basename(name).startswith("python") and any(map(_isolates, options)):
        raise HalomemError(f"with -E, -I or -S, {name} would run without a budget")
    return program


def become(program: list[str]) -> NoReturn:
    # Python ignores these signals, and the new program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(program[0], program)
    except OSError as error:
        raise HalomemError(f"can't run {program[0]!r}: {error.strerror}") from error


def _isolates(option: str) -> bool:
    return re.match("-[bBdiOPqsuvx]*[EIS]", option) is not None


def _start_of(script: str) -> bytes:
    try:
        with open(script, "rb") as file:
            return file.read(256)
    except OSError as error:
        raise HalomemError(f"can't read {script!r}: {error.strerror}") from error


def _is_python(script: str) -> bool:
    start = _start_of(script)
    is_shell = script.endswith(".sh") or re.match(rb"#!.*\b(ba|da|z|k)?sh\b", start)
    # If the interpreter's path is long, pip writes commands that are valid as shell and as Python.
    is_both = script.endswith(".py") or b"'''exec'" in start
    return not start.startswith(b"\x7fELF") and (is_both or not is_shell)
