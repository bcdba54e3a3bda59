"""Draws docs/speed.svg from the rows of `activations` in the table of docs/benchmarks.md."""

import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
# GiB that the card shows beside the budget.
CUDAS_OWN = 0.8
LABELS = {"halo": "halomem", "checkpoint": "hand-picked checkpointing"}


def points() -> dict[str, list[tuple[float, float]]]:
    """For each method, the card's peak and the speed of each of its rows."""
    table = (
        (DOCS / "benchmarks.md").read_text().partition("| `activations`")[2].partition("\n| `")[0]
    )
    found: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for row in table.splitlines():
        job, budget, speed, _, peers = (cell.strip() for cell in row.split("|")[-6:-1])
        card = float(job.split()[-1]) if budget == "fits" else float(budget) + CUDAS_OWN
        found["halo"].append((card, float(speed)))
        for peer, its_speed, its_card in re.findall(r"`(\w+)` ([\d.]+) in ([\d.]+)", peers):
            found[peer].append((float(its_card), float(its_speed)))
    return found


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "halomem"})
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    found = points()
    for (method, label), marker in zip(LABELS.items(), "os", strict=True):
        axes.plot(*zip(*sorted(found[method]), strict=True), marker=marker, label=label)
    axes.set(xlabel="Peak use of the card (GiB)", ylabel="Speed (stock PyTorch is 1)")
    axes.set(title="Training Llama 1.1B", xlim=(0, None), ylim=(0, 1.05))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left", frameon=False, fontsize="small")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
