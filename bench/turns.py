"""Compares halomem with checkpointing on a host whose speed varies.

Stock and both methods at each budget stay alive on the card together, and take one step each in
turn. So they all meet the same load, which rows that run one after another do not.
"""

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import run  # It prepares the environment for the other imports.
from measure import GIB, Row, card_name, prepare
from workloads import WORKLOADS, Budget

import torch


def serve(row: Row, pipe: Connection) -> None:
    """Take a step of each length that arrives, and answer with its seconds and the peak so far."""
    trainer = prepare(row, None)
    torch.cuda.empty_cache()
    while True:
        length, began = pipe.recv(), time.perf_counter()
        trainer.step(length)
        torch.cuda.synchronize()
        pipe.send((time.perf_counter() - began, torch.cuda.max_memory_allocated()))


class Runner:
    def __init__(self, row: Row) -> None:
        context = multiprocessing.get_context("fork")
        self.row, (self.pipe, theirs) = row, context.Pipe()
        self.process = context.Process(target=serve, args=(row, theirs), daemon=True)
        self.process.start()
        theirs.close()
        for length in WORKLOADS[row.workload].warm_up:
            self.step(length)
        row.step_seconds.clear()

    def step(self, length: int) -> None:
        self.pipe.send(length)
        seconds, self.row.allocated_peak = self.pipe.recv()
        self.row.step_seconds.append(seconds)


def compare(name: str, budgets: list[Budget], rounds: int) -> None:
    runners = [Runner(Row(name, "stock"))]
    stock = runners[0].row
    runners += map(Runner, run.rows(stock, budgets, ["halo", "checkpoint"]))
    for length in (WORKLOADS[name].timed * rounds)[:rounds]:
        for runner in runners:
            runner.step(length)
    for runner in runners:
        row = runner.row
        pairs = zip(stock.step_seconds, row.step_seconds, strict=True)
        speed = statistics.median(theirs / ours for theirs, ours in pairs)
        size, step = row.budget or row.allocated_peak / GIB, statistics.median(row.step_seconds)
        print(
            f"{name:<13} {row.method:<11} {size:5.1f} GiB {step * 1e3:7.1f} ms  speed {speed:.3f}"
        )
        runner.process.kill()
        runner.process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", type=run.parse_workload, help="NAME@26,70%%")
    parser.add_argument("--rounds", type=int, default=15, help="the steps that each takes")
    options = parser.parse_args()
    run.require_gpu(parser)
    print(f"{card_name()}, PyTorch {torch.__version__}. Each figure is a median.")
    for name, budgets in options.workloads:
        compare(name, budgets, options.rounds)


if __name__ == "__main__":
    main()
