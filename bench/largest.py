"""The largest Llama that each method trains in full, within a card's and a host's memory."""

import argparse
import functools
import os

import run  # Prepares the environment, before PyTorch is imported.
from measure import GIB, Row, card_name, measure
from workloads import SEQUENCE, WORKLOADS, Workload, in_full

LAYER = 4 * 4096**2 + 3 * 4096 * 11008
EMBEDDINGS = 2 * 32000 * 4096
# A weight, its gradient and AdamW's two moments, in bf16.
BYTES_PER_WEIGHT = 8
CUDAS_OWN = GIB


def attempt(method: str, layers: int, budget: float | None) -> Row:
    name, steps = f"{layers} layers", [SEQUENCE] * 3
    WORKLOADS[name] = Workload(functools.partial(in_full, layers), [], [], steps, steps[:2])
    return measure(Row(name, method, budget if method == "halo" else None), None, patience=120)


def largest(method: str, card: float, host: float) -> tuple[int, Row] | None:
    """It counts down from the most layers whose tensors the method's memory could hold."""
    room = {"stock": card, "fsdp2": host, "halo": card + host}[method] * GIB
    for layers in range(int(room / BYTES_PER_WEIGHT - EMBEDDINGS) // LAYER, 0, -1):
        row = attempt(method, layers, card)
        # halomem keeps its own limits.
        is_within = row.card_peak <= card * GIB + CUDAS_OWN and row.host_peak <= host * GIB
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
        stock = attempt("stock", layers, None).seconds
        speed = f"{stock / row.seconds:.2f}" if stock and row.seconds else "unknown"
        billions = (layers * LAYER + EMBEDDINGS) / 1e9
        print(f"{method}: {billions:.1f} billion weights in {layers} layers, at speed {speed}")


if __name__ == "__main__":
    main()
