"""The commands that work on traces. They need neither PyTorch nor a GPU."""

import argparse
import json
import re
import sys
import time
from typing import Any

from halomem import _native
from halomem._native import Settings

_BAR_WIDTH = 30
_SECONDS_BETWEEN_BARS = 0.1


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    replay = commands.add_parser(
        "replay",
        help="run a trace under a policy, a budget and a pool",
        description="Replay a trace of halomem, PyTorch, Umpire or RMM, or a lifetimes CSV.",
        allow_abbrev=False,
    )
    replay.set_defaults(action=_replay)
    add = replay.add_argument
    add("trace", metavar="TRACE", help="the file, whose format is told by its content")
    add_device(replay)
    add("--budget", metavar="SIZE", help="like 24GiB, or 80%% of the trace's peak (default: none)")
    add("--policy", metavar="NAME", help=", ".join(_native.policies()))
    add("--config", metavar="FILE", help="a TOML file, which flags override")
    add("--pool", metavar="NAME", default="halomem", help="halomem (the default), quickpool, numa")
    add("--first-block", metavar="SIZE", help="QuickPool's first block (default: 512MiB)")
    add(
        "--lifetimes",
        metavar="SOURCE",
        help="predicted, ignored or oracle (default: predicted, but ignored by a plain QuickPool)",
    )
    add("--model", metavar="FILE", help="predict lifetimes with a model from `halomem train`")
    add("--fast-speed", metavar="SPEED", help="of accesses to the fast tier (default: 4000GB/s)")
    add("--slow-speed", metavar="SPEED", help="of accesses to the slow tier (default: 51GB/s)")
    add("--link-speed", metavar="SPEED", help="of copies, in each direction (default: 53GB/s)")
    add("--json", action="store_true", help="print JSON")
    add("--ult", metavar="FILE", help="write the pool's size at each event, for PyDV")

    train = commands.add_parser(
        "train",
        help="learn from traces which allocations are permanent",
        description="Fit a model of lifetimes. The last of several traces gives the scores.",
        allow_abbrev=False,
    )
    train.set_defaults(action=_train)
    train.add_argument("traces", metavar="TRACE", nargs="+", help="runs of the same program")
    train.add_argument("-o", dest="output", metavar="MODEL", required=True, help="the new model")
    train.add_argument("--json", action="store_true", help="print JSON")


def add_device(command: argparse.ArgumentParser) -> None:
    def gpu(text: str) -> int:
        if not re.fullmatch(r"(cuda:)?[0-9]{1,4}", text):
            raise argparse.ArgumentTypeError(f"{text!r} is not like 1 or cuda:1")
        return int(text.removeprefix("cuda:"))

    usual = "the one that ran out of memory, or else the fullest"
    command.add_argument("--device", metavar="GPU", type=gpu, help=f"of a snapshot ({usual})")


def _replay(options: argparse.Namespace) -> None:
    settings = Settings(
        config=options.config, budget=options.budget, policy=options.policy, model=options.model
    )
    is_baseline = options.pool == "quickpool" and options.model is None
    bar = _Bar()
    try:
        outcome = _native.replay(
            options.trace,
            settings,
            device=options.device,
            pool=options.pool,
            first_block=options.first_block,
            lifetimes=options.lifetimes or ("ignored" if is_baseline else "predicted"),
            speeds=[options.fast_speed, options.slow_speed, options.link_speed],
            ult=options.ult,
            progress=bar.show,
        )
    finally:
        bar.clear()
    _print(*outcome, as_json=options.json)


def _train(options: argparse.Namespace) -> None:
    _print(*_native.train(options.traces, options.output), as_json=options.json)


def _print(text: str, data: dict[str, Any], *, as_json: bool) -> None:
    print(json.dumps(data, indent=2) if as_json else text.rstrip())


class _Bar:
    """A progress bar on a terminal."""

    def __init__(self) -> None:
        self.shown_at: float | None = None

    def show(self, done: int, total: int) -> None:
        now = time.monotonic()
        is_due = self.shown_at is None or now > self.shown_at + _SECONDS_BETWEEN_BARS
        if is_due and sys.stderr.isatty():
            self.shown_at = now
            filled = "#" * (_BAR_WIDTH * done // total)
            sys.stderr.write(f"\r[{filled:<{_BAR_WIDTH}}] {done:,} of {total:,} events")
            sys.stderr.flush()

    def clear(self) -> None:
        if self.shown_at is not None:
            sys.stderr.write("\r\x1b[K")
