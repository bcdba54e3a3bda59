"""The largest Llama that each method trains in full, within a card's and a host's memory."""

import argparse
import functools
import os
from collections.abc import Callable

import run  # Prepares the environment, before PyTorch is imported.
from measure import GIB, Row, card_name, measure
from workloads import SEQUENCE, WORKLOADS, Workload, in_full

LAYER = 4 * 4096**2 + 3 * 4096 * 11008
EMBEDDINGS = 2 * 32000 * 4096
# Two small models, from whose memory that of larger ones is estimated.
SAMPLES = 4, 8


def attempt(method: str, layers: int, budget: float | None = None) -> Row:
    name, steps = f"{layers} layers", [SEQUENCE] * 2
    workload = Workload(functools.partial(in_full, layers), [], [], steps, steps, settling=2)
    WORKLOADS[name] = workload
    return measure(Row(name, method, budget), None, patience=120)


def most_layers(method: str, need: Callable[[Row], int], room: float) -> int:
    """An estimate of how many layers have a `need` of at most `room` GiB."""
    small, large = (need(attempt(method, layers)) for layers in SAMPLES)
    return int(SAMPLES[1] + (room * GIB - large) / (large - small) * (SAMPLES[1] - SAMPLES[0]))


def largest(method: str, card: float, host: float) -> tuple[int, Row] | None:
    """It counts down from an estimate. halomem keeps its own limits, and the others are checked."""
    if method == "fsdp2":
        estimate = most_layers(method, lambda row: row.host_peak, host)
    else:
        room = card + host if method == "halo" else card
        estimate = most_layers("stock", lambda row: row.allocated_peak, room)
    for layers in range(estimate, 0, -1):
        row = attempt(method, layers, card if method == "halo" else None)
        is_within = row.allocated_peak <= card * GIB and row.host_peak <= host * GIB
        if row.seconds and (is_within or method == "halo"):
            return layers, row
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", type=float, default=24, help="GiB")
    parser.add_argument("--host", type=float, default=64, help="GiB")
    parser.add_argument("methods", nargs="*", default=["stock", "fsdp2", "halo"])
    options = parser.parse_args()
    run.require_gpu(parser)
    os.environ["HALOMEM_HOST_BUDGET"] = str(int(options.host * GIB))
    print(f"{card_name()}, with {options.card} GiB of the card and {options.host} of the host.")
    for method in options.methods:
        if (found := largest(method, options.card, options.host)) is None:
            print(f"{method}: not even one layer")
            continue
        layers, row = found
        stock = attempt("stock", layers).seconds
        speed = f"{stock / row.seconds:.2f}" if stock and row.seconds else "unknown"
        billions = (layers * LAYER + EMBEDDINGS) / 1e9
        print(f"{method}: {billions:.1f} billion weights in {layers} layers, at speed {speed}")


if __name__ == "__main__":
    main()
