"""The time and the host memory that it takes to load a model of three times the budget."""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable

import halomem
import run  # Prepares the environment, before PyTorch is imported.
from measure import GIB, card_name, in_child, link_speed, resident_peak
from transformers import LlamaForCausalLM
from workloads import in_full

import torch


def save(folder: str, layers: int, _ready: Callable[[], None]) -> int:
    model = in_full(layers).model
    LlamaForCausalLM.save_pretrained(model, folder)
    return sum(weight.nbytes for weight in model.parameters())


def load(folder: str, budget: int | None, device_map: str | None, _ready: object) -> str:
    if budget:
        halomem.enable(budget, backend="cuda")
    torch.zeros(1, device="cuda")
    began, resident = time.perf_counter(), resident_peak()
    model = LlamaForCausalLM.from_pretrained(folder, device_map=device_map).to("cuda")
    torch.cuda.synchronize()
    speed = sum(weight.nbytes for weight in model.parameters()) / (time.perf_counter() - began)
    pinned = halomem.stats()["slow"]["reserved"]["high_water"] if budget else 0
    return (
        f"{speed / 1e9:.1f} GB/s, {pinned / GIB:.1f} GiB pinned, and "
        f"{(resident_peak() - resident) / GIB:.1f} GiB resident with the mapped files"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    layers = parser.parse_args().layers
    run.require_gpu(parser)
    with tempfile.TemporaryDirectory() as folder:
        size, _ = in_child(functools.partial(save, folder, layers))
        print(f"{card_name()}, link {link_speed() / 1e9:.1f} GB/s, model {size / GIB:.1f} GiB.")
        for device_map in (None, "cuda"):
            for method, budget in [("stock", None), ("halo", size // 3)]:
                figures, _ = in_child(functools.partial(load, folder, budget, device_map))
                print(f"{method}, device_map={device_map}: {figures}", flush=True)


if __name__ == "__main__":
    main()
