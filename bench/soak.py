"""Trains a small transformer for long, with varying lengths, evaluations and checkpoints.

Memory and speed should stay flat, and each checkpoint should hold what stock PyTorch's does.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import halomem

import torch
from torch import nn

MIB = 1 << 20
WINDOWS = 10
EVALUATED_EVERY = 25
COLUMNS = "{:>6} {:>8} {:>8} {:>8} {:>8} {:>8} {:>8} {:>8} {:>8} {:>8}  {}"
HEADER = "steps ms/step live fast host process moved rebuilt spilled remaps checkpoint"
# Width, batch, and two budgets in MiB: one above the weights with their state, and one below.
SIZES = {"cuda": (512, 8, 272, 160), "cpu": (128, 4, 24, 10)}
LENGTHS = range(32, 161)


def train(device: str, steps: int) -> Iterator[tuple[list[float], str]]:
    """For each tenth of the run, its steps' times, and a hash of the losses and the checkpoint."""
    width, batch, *_ = SIZES[device]
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    with torch.device(device):
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True)
        model = nn.TransformerEncoder(layer, 4)
    del layer
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    dice, seen = random.Random(0), hashlib.sha256()

    def loss() -> torch.Tensor:
        inputs = torch.randn(batch, dice.choice(LENGTHS), width, device=device)
        return nn.functional.mse_loss(model(inputs), inputs.roll(1, 2))

    def step(number: int) -> float:
        if number % EVALUATED_EVERY == 0:
            model.eval()
            with torch.no_grad():
                seen.update(repr([loss().item() for _ in range(3)]).encode())
            model.train()
        began, latest = time.perf_counter(), loss()
        latest.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.update(repr(latest.item()).encode())
        return time.perf_counter() - began

    for _ in range(WINDOWS):
        seconds = [step(number) for number in range(max(steps // WINDOWS, 1))]
        with tempfile.TemporaryFile() as file:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
            file.seek(0)
            seen.update(file.read())
        yield seconds, seen.hexdigest()


def stock_hashes(device: str, steps: int) -> list[str]:
    return [digest for _, digest in train(device, steps)]


def figures(seconds: list[float], before: dict[str, int]) -> list[str]:
    stats = halomem.stats()
    tiers = stats["fast"], stats["slow"]
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    sizes = [sum(tier["used"]["current"] for tier in tiers)]
    sizes += [*(tier["reserved"]["current"] for tier in tiers), resident]
    rates = []
    for key in ("bytes_moved", "bytes_recomputed", "bytes_spilled", "remaps"):
        rates.append((stats[key] - before.get(key, 0)) / len(seconds))
        before[key] = stats[key]
    shown = [statistics.median(seconds) * 1e3, *(size / MIB for size in sizes + rates[:-1])]
    return [f"{figure:.1f}" for figure in [*shown, rates[-1]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--tight", action="store_true", help="move weights and state too")
    options = parser.parse_args()
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
    device = "cuda" if torch.cuda.device_count() else "cpu"
    with multiprocessing.get_context("spawn").Pool(1) as stock:
        expected = stock.apply(stock_hashes, (device, options.steps))
    halomem.enable(SIZES[device][2 + options.tight] * MIB, backend=device)

    print(f"{halomem.stats()['hardware']}. Sizes in MiB; `moved` to `remaps` are per step.")
    print(COLUMNS.format(*HEADER.split()))
    before, done = dict[str, int](), 0
    for (seconds, digest), stocks in zip(train(device, options.steps), expected, strict=True):
        done += len(seconds)
        verdict = "stock's" if digest == stocks else "DIFFERS"
        print(COLUMNS.format(done, *figures(seconds, before), verdict), flush=True)
    sys.exit(digest != stocks)


if __name__ == "__main__":
    main()
