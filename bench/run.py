"""Trains each workload with stock PyTorch, each policy and each installed peer, on one GPU."""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# Lets libraries ask whether there is a GPU without starting CUDA, which would break the forks.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# For stock and the peers. Otherwise batches of many lengths make them empty their cache at times.
os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
# Importing torchao starts it too, so hide that from transformers until a row asks for it.
sys.modules["torchao"] = None  # type: ignore[assignment]

import numpy
from halomem import _native
from measure import (
    COPIES_ONLY,
    GIB,
    NO_OVERLAP,
    PLAN,
    UNCOMPRESSED,
    Row,
    card_name,
    link_speed,
    measure,
)
from workloads import WORKLOADS, Budget

import torch

COLUMNS = (
    "{:<13} {:<13} {:>6} {:>8} {:>9} {:>6} {:>6} {:>6} {:>6} {:>7} {:>7} {:>6} {:>6} {:>7}  {}"
)
HEADER = (
    "workload method budget ms/step predicted speed bound card moved rebuilt spilled held pinned "
    "first/s note"
)

# The seconds after which a row is cut short.
PATIENCE = 60


def machine(link: float) -> str:
    return f"{card_name()}, PyTorch {torch.__version__}, link {link / 1e9:.1f} GB/s. Sizes in GiB."


def measure_stock(name: str, patience: float) -> Row:
    if WORKLOADS[name].needs_rehearsal:
        measure(Row(name, "stock"), None, patience)
    return measure(Row(name, "stock"), None, patience)


def in_gib(budget: Budget, stock: Row) -> float | None:
    """A percentage is of the most that stock had allocated."""
    if isinstance(budget, str):
        return stock.allocated_peak * float(budget[:-1]) / 100 / GIB
    return budget


def rows(stock: Row, budgets: list[Budget], methods: list[str] | None) -> Iterator[Row]:
    name = stock.workload
    policies = [*_native.policies(), COPIES_ONLY, NO_OVERLAP, UNCOMPRESSED]
    peers = WORKLOADS[name].peers
    if methods is None or PLAN in methods:
        yield Row(name, PLAN)
    for given in budgets:
        budget = in_gib(given, stock)
        budgeted = [*policies, *(peer for peer in peers if peer == "checkpoint")]
        for method in budgeted if budget else ["halo"]:
            if methods is None or method in methods:
                yield Row(name, method, budget)
    for peer in peers:
        if peer != "checkpoint" and (methods is None or peer in methods):
            yield Row(name, peer)


def link_bound(row: Row, stock: Row, link: float) -> float | None:
    """The best speed that copies allow: the excess goes out before the peak and back after."""
    if row.budget is None or stock.seconds is None or len(set(WORKLOADS[row.workload].warm_up)) > 1:
        return None
    copying = 2 * (stock.allocated_peak - row.budget * GIB) / link
    return stock.seconds / max(stock.seconds, copying)


def show(row: Row, stock: Row, link: float) -> None:
    def number(value: float | None, unit: float = 1, digits: int = 1) -> str:
        return "-" if value is None else f"{value / unit:.{digits}f}"

    cells = [
        row.workload,
        row.method,
        number(row.budget),
        number(row.seconds, 1e-3),
        number(row.forecast["seconds"] if row.forecast else None, 1e-3),
        number(stock.seconds / row.seconds if stock.seconds and row.seconds else None, digits=3),
        number(link_bound(row, stock, link) if row.stats else None, digits=3),
        number(row.card_peak or None, GIB),
        number(row.per_step.get("bytes_moved"), GIB),
        number(row.per_step.get("bytes_recomputed"), GIB),
        number(row.per_step.get("bytes_spilled"), GIB),
        *(
            number(row.stats["slow"][gauge]["high_water"] if row.stats else None, GIB)
            for gauge in ("used", "reserved")
        ),
        number(row.step_seconds[0] if row.step_seconds else None),
        row.note,
    ]
    print(COLUMNS.format(*cells), flush=True)


def parse_workload(text: str) -> tuple[str, list[Budget]]:
    name, _, budgets = text.partition("@")
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(WORKLOADS)}")
    if not budgets:
        return name, WORKLOADS[name].budgets
    return name, [parse_budget(budget) for budget in budgets.split(",")]


def parse_budget(text: str) -> Budget:
    if text == "fits":
        return None
    number = float(text.removesuffix("%"))
    return text if text.endswith("%") else number


def require_gpu(parser: argparse.ArgumentParser) -> None:
    if torch.cuda.device_count() == 0:
        parser.error("the benchmark needs a GPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", type=parse_workload, help="NAME or NAME@26,70%%,fits (default: all)"
    )
    parser.add_argument(
        "--methods",
        type=lambda text: text.split(","),
        help="policies, peers, plan, copies-only, no-overlap and uncompressed",
    )
    parser.add_argument("--config", help="a TOML file for halomem's rows")
    parser.add_argument(
        "--patience", type=float, default=PATIENCE, help="seconds before a row is cut short"
    )
    parser.add_argument("--timed", type=int, help="the most steps to time in a row")
    parser.add_argument(
        "--exact", action="store_true", help="use deterministic kernels, and compare the last loss"
    )
    parser.add_argument("--json", type=Path, help="also write every figure here")
    options = parser.parse_args()
    require_gpu(parser)
    if options.exact:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)

    link, results = link_speed(), []
    print(machine(link))
    print(COLUMNS.format(*HEADER.split()), flush=True)
    for name, budgets in options.workloads or map(parse_workload, WORKLOADS):
        WORKLOADS[name].timed = WORKLOADS[name].timed[: options.timed]
        stock = measure_stock(name, options.patience)
        others = (
            measure(row, options.config, options.patience)
            for row in rows(stock, budgets, options.methods)
        )
        curve: list[tuple[float, float]] = []
        for row in itertools.chain([stock], others):
            curve = row.curve or curve
            if curve and row.method == "halo" and row.budget:
                forecast = numpy.interp(row.budget, *numpy.array(curve).T)
                row.note += f"the plan said {forecast:.3f}. "
            if options.exact and row.stats:
                row.note += "stock's loss" if row.loss == stock.loss else "ANOTHER LOSS"
            show(row, stock, link)
            results.append(dataclasses.asdict(row))
            if options.json:
                options.json.write_text(json.dumps({"card": card_name(), "rows": results}))


if __name__ == "__main__":
    main()
