"""One row of the benchmark, in a process of its own, while this one watches the card."""

import gc
import itertools
import json
import multiprocessing
import resource
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import halomem
import peers
import pynvml
from halomem import _native, _plan
from workloads import WORKLOADS

import torch

GIB = 1 << 30
# The default policy with recomputation off.
COPIES_ONLY = "copies-only"
# The default policy with compression off.
UNCOMPRESSED = "uncompressed"
# The default policy, with no piece of an update left for the next forward.
NO_OVERLAP = "no-overlap"
# As `halomem plan` runs the job: with no budget, for the forecasts at others.
PLAN = "plan"
T = TypeVar("T")


@dataclass
class Row:
    workload: str
    method: str
    budget: float | None = None
    seconds: float | None = None
    step_seconds: list[float] = field(default_factory=list)
    # What halomem expected of the first timed step as it began, and so from the warm-up alone.
    forecast: dict[str, float] | None = None
    # For `PLAN`, pairs of a budget and the speed that is forecast there, smallest budget first.
    curve: list[tuple[float, float]] = field(default_factory=list)
    # The remaps that had been made by the end of each step.
    remaps: list[int] = field(default_factory=list)
    loss: float | None = None
    allocated_peak: int = 0
    card_peak: int = 0
    # How far the process's resident memory has grown at most, pinned or not.
    host_peak: int = 0
    # The bytes copied and spilled in a timed step, and halomem's figures at the end.
    per_step: dict[str, float] = field(default_factory=dict)
    stats: dict[str, Any] = field(default_factory=dict)
    note: str = ""
    # For `checkpoint`, the number of blocks, once that is known.
    checkpointed: int | None = None

    @property
    def is_ours(self) -> bool:
        return self.method not in ("stock", "checkpoint", *peers.OFFLOADERS)


def measure(row: Row, config: str | None, patience: float) -> Row:
    try:
        # Trying a shape would spare the peer what the other rows pay for its first use.
        if row.method == "checkpoint" and len(WORKLOADS[row.workload].timed) == 1:
            row = in_child(lambda _ready: (prepare(row, config), row)[1])[0]
        row, card_peak = in_child(lambda ready: _train(row, config, patience, ready))
        row.card_peak = card_peak
    except ChildProcessError as error:
        row.note = str(error)
    return row


def card_name() -> str:
    return str(pynvml.nvmlDeviceGetName(_card()))


def resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def link_speed() -> float:
    """Bytes a second of a bare pinned copy, in the slower direction."""

    def copy(_ready: Callable[[], None]) -> float:
        host = torch.empty(GIB // 2, dtype=torch.uint8, pin_memory=True)
        device, seconds = host.cuda(), []
        for target, source in [(host, device), (device, host)] * 2:
            began = time.perf_counter()
            target.copy_(source)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - began)
        return len(host) / max(seconds[2:])

    return in_child(copy)[0]


def prepare(row: Row, config: str | None) -> peers.Trainer:
    """Build the row's job in this process, with its method."""
    workload = WORKLOADS[row.workload]
    budget = None if row.budget is None else int(row.budget * GIB)
    if row.method in (COPIES_ONLY, UNCOMPRESSED):
        settings = Path(__file__).with_name(f"{row.method}.toml")
        halomem.enable(budget, config=settings, backend="cuda")
    elif row.method == NO_OVERLAP:
        halomem.enable(budget, config=config, backend="cuda")
        _native.set_postponing(False)
    elif row.method == PLAN:
        _native.survey()
        halomem.enable(config=config, backend="cuda")
    elif row.is_ours:
        halomem.enable(budget, policy=row.method, config=config, backend="cuda")
    torch.manual_seed(0)
    job = workload.build()
    if row.method == "checkpoint" and budget is not None:
        if row.checkpointed is None:
            row.checkpointed = peers.fewest_checkpoints(job, budget, workload.timed[0])
        return peers.checkpointing(job, row.checkpointed)
    return peers.OFFLOADERS.get(row.method, peers.plain)(job)


def _train(row: Row, config: str | None, patience: float, ready: Callable[[], None]) -> Row:
    workload, resident, is_ours = WORKLOADS[row.workload], resident_peak(), row.is_ours
    trainer = prepare(row, config)
    row.note = trainer.note
    if not is_ours:
        # A peer is not charged for what it took to set it up.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        ready()

    def run(lengths: list[int]) -> list[float]:
        ends = [time.perf_counter()]
        for length in lengths:
            row.loss = trainer.step(length)
            if is_ours and len(ends) == 1:
                row.forecast = halomem.stats()["forecast"]
            if is_ours and row.budget:
                row.remaps.append(halomem.stats()["remaps"])
            ends.append(time.perf_counter())
            if sum(row.step_seconds) + ends[-1] - ends[0] > patience:
                break
        torch.cuda.synchronize()
        ends[-1] = time.perf_counter()
        seconds = [end - start for start, end in itertools.pairwise(ends)]
        row.step_seconds += seconds
        return seconds

    warm_up, lengths = workload.warm_up, workload.timed
    # Losses can be compared only after as many steps.
    if is_ours or torch.are_deterministic_algorithms_enabled():
        warm_up = warm_up + warm_up[-1:] * workload.settling
    if row.method == PLAN:
        *warm_up, last = (warm_up + lengths)[: _plan.DEFAULT_STEPS]
        lengths = [last]
    run(warm_up)
    before = _totals() if is_ours else {}
    timed = run(lengths)
    row.seconds, row.allocated_peak = sum(timed) / len(timed), torch.cuda.max_memory_allocated()
    row.host_peak = resident_peak() - resident
    if row.method == PLAN:
        points = json.loads(_native.curve(0))["points"]
        row.curve = sorted((it["budget_bytes"] / GIB, it["speed"]) for it in points)
    elif len(row.step_seconds) < len(warm_up + lengths):
        row.note += f"cut short after {len(row.step_seconds)} steps"
    if is_ours:
        row.stats = halomem.stats()
        row.per_step = {key: (now - before[key]) / len(timed) for key, now in _totals().items()}
    return row


def _totals() -> dict[str, float]:
    stats = halomem.stats()
    kinds = ("moved", "on_demand", "spilled", "recomputed", "compressed")
    totals = {key: stats[key] for key in ["remaps", *(f"bytes_{kind}" for kind in kinds)]}
    postponed = _native.pieces_postponed()
    return {**totals, "stall_seconds": stats["stalls"]["seconds"], "pieces_postponed": postponed}


def _card() -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(torch.cuda._get_nvml_device_index(0))


def in_child(work: Callable[[Callable[[], None]], T]) -> tuple[T, int]:
    """The result, and the card's peak use since the start or since `work` last said "ready"."""

    def run(pipe: Connection) -> None:
        try:
            pipe.send(("done", work(lambda: pipe.send(("ready", None)))))
        except ModuleNotFoundError as error:
            pipe.send(("failed", f"skipped: {error.name} is not installed"))
        except Exception as error:
            traceback.print_exc()
            pipe.send(("failed", f"failed: {type(error).__name__}"))

    # Forking saves each row the imports. This process never starts CUDA. A collection in the
    # child would copy every page of the imports, in the middle of some step.
    gc.freeze()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run, args=(sender,))
    child.start()
    sender.close()
    card, peak = _card(), 0
    try:
        while True:
            while not receiver.poll(0.02):
                peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).used)
            kind, value = receiver.recv()
            if kind == "done":
                return value, peak
            if kind == "failed":
                raise ChildProcessError(value)
            peak = 0
    except EOFError:
        raise ChildProcessError("failed: the process died") from None
    finally:
        child.kill()
        child.join()
