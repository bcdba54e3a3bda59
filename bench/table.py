"""Measures the rows of the table in docs/benchmarks.md, and prints them as Markdown."""

import argparse
from collections.abc import Iterator

import run  # Prepares the environment, before PyTorch is imported.
from measure import GIB, Row, link_speed, measure
from workloads import Budget

# For each workload, its description, its budgets, and the peer to set beside each budget.
TABLE: dict[str, tuple[str, dict[Budget, str]]] = {
    "small": ("Llama 134M on 512 tokens a batch", {None: ""}),
    "activations": (
        "Llama 1.1B on 8 sequences of 2,048",
        {None: "", 46.8: "checkpoint", 41.6: "checkpoint", 26: "checkpoint", 16: "checkpoint"},
    ),
    "whole": ("That, compiled whole", {34: "partitioner", 26: ""}),
    "blocks": ("With compiled blocks", {26: "partitioner", 20: ""}),
    "fused": ("With Triton kernels", {"50%": "checkpoint"}),
    "sft": ("Qwen2 1.5B on padded batches", {44: "", 35: "", 26: "checkpoint", 16: ""}),
    "long": ("Llama 1.2B on 32,768 tokens", {24: "", 14: "liger"}),
    "resnet": ("ResNet-152", {"90%": "checkpoint", "50%": "checkpoint"}),
    "vit": ("ViT large", {"50%": "checkpoint"}),
    "bert": ("BERT large", {"50%": "checkpoint"}),
    "gpt2": ("GPT-2 large", {"50%": "checkpoint"}),
    "moe": ("Mixtral 1.2B", {"50%": "checkpoint"}),
    "t5": ("T5 large", {"90%": "checkpoint", "50%": "checkpoint"}),
    "state": ("Llama 3B, 4 batches a step", {34: "", 24: ""}),
    "state-fsdp": ("That under FSDP2, on one rank", {24: ""}),
    "state-ddp": ("Under DDP, on one rank", {34: ""}),
    "big": ("Llama 6.7B", {76: ""}),
    "frozen": ("LoRA on Llama 6.7B", {7: "unsloth"}),
    "qlora": ("With NF4 weights", {"50%": ""}),
    "flux": ("LoRA on a diffusion model of 12B", {14: "", 8: ""}),
    "flux-forward": ("Its forward alone", {8: "groups"}),
}
HEADER = ["Workload", "Job, and what stock needs", "Budget", "halomem", "Pinned", "Peer"]


def speed(row: Row, stock: Row) -> str:
    """A row that failed or was cut short says so."""
    if not (stock.seconds and row.seconds):
        return row.note or f"stock {stock.note}"
    return f"{stock.seconds / row.seconds:.2f}" + (
        " (cut short)" if "cut short" in row.note else ""
    )


def cells(name: str) -> Iterator[list[str]]:
    description, peers = TABLE[name]
    stock = run.measure_stock(name, run.PATIENCE)
    job = [f"`{name}`", f"{description}: {stock.card_peak / GIB:.1f}"]
    for given, peer in peers.items():
        budget = run.in_gib(given, stock)
        ours = measure(Row(name, "halo", budget), None, run.PATIENCE)
        pinned = ours.stats["slow"]["reserved"]["high_water"] / GIB if ours.stats else 0
        beside = ""
        if peer:
            row = Row(name, peer, budget if peer == "checkpoint" else None)
            row = measure(row, None, run.PATIENCE)
            beside = f"`{peer}` {speed(row, stock)} in {row.card_peak / GIB:.1f}"
        size = "fits" if budget is None else f"{budget:.3g}"
        yield [*job, size, speed(ours, stock), f"{pinned:.1f}", beside]
        job = ["", ""]


def show(line: list[str]) -> None:
    print(f"| {' | '.join(line)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all")
    names = parser.parse_args().workloads or list(TABLE)
    if set(names) - set(TABLE):
        parser.error(f"choose from {', '.join(TABLE)}")
    run.require_gpu(parser)
    print(run.machine(link_speed()), end="\n\n")
    show(HEADER)
    show(["---"] * len(HEADER))
    for name in names:
        for line in cells(name):
            show(line)


if __name__ == "__main__":
    main()
