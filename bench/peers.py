"""The other ways to save memory, each set up as its documentation says."""

import bisect
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from habits import join_one_rank
from torch.utils.checkpoint import checkpoint
from workloads import Job

import torch


@dataclass
class Trainer:
    job: Job
    optimizer: Any
    around_forward: Callable[[], AbstractContextManager[Any]] = nullcontext
    note: str = ""
    # What works through hooks, and has to stay alive.
    helper: object = None

    def step(self, length: int) -> float:
        for _ in range(self.job.accumulate):
            with self.around_forward(), torch.autocast("cuda", torch.bfloat16):
                loss = self.job.loss(length)
            if not self.job.trains:
                return loss.item()
            loss.backward()
        if self.job.clips:
            torch.nn.utils.clip_grad_norm_(self.job.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def _trainable(job: Job) -> list[torch.nn.Parameter]:
    return [parameter for parameter in job.model.parameters() if parameter.requires_grad]


def plain(job: Job) -> Trainer:
    return Trainer(job, job.optimizer(_trainable(job)) if job.trains else None)


def checkpointing(job: Job, count: int) -> Trainer:
    """Checkpoints the first blocks. A `count` beyond their number says that no choice fits."""
    _checkpoint(job.blocks[:count])
    note = f"{count} blocks" if count <= len(job.blocks) else "all blocks, over the budget"
    return replace(plain(job), note=note)


def fewest_checkpoints(job: Job, budget: int, length: int) -> int:
    """How many of the first blocks to checkpoint so that the allocated bytes fit the budget."""
    trainer, forwards = plain(job), [block.forward for block in job.blocks]

    def fits(count: int) -> bool:
        _checkpoint(job.blocks[:count])
        torch.cuda.reset_peak_memory_stats()
        trainer.step(length)
        for block, forward in zip(job.blocks, forwards, strict=True):
            block.forward = forward
        return torch.cuda.max_memory_allocated() <= budget

    fits(len(job.blocks))  # Creates the optimizer's state.
    count = bisect.bisect_left(range(len(job.blocks) + 1), True, key=fits)
    trainer.optimizer.state.clear()
    return count


def _checkpoint(blocks: Sequence[torch.nn.Module]) -> None:
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def save_on_cpu(job: Job) -> Trainer:
    trainer = plain(job)
    trainer.around_forward = lambda: torch.autograd.graph.save_on_cpu(pin_memory=True)
    return trainer


def trl(job: Job) -> Trainer:
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    trainer, offloading = plain(job), get_act_offloading_ctx_manager(job.model)
    trainer.around_forward = lambda: offloading
    return trainer


def liger(job: Job) -> Trainer:
    """It changes the model's code, and its bits."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    _apply_liger_kernel_to_instance(job.model)
    return plain(job)


def partitioner(job: Job) -> Trainer:
    """The compiler's own choice of what to recompute, which changes what it fuses."""
    torch._functorch.config.activation_memory_budget = 0.5
    return plain(job)


def torchao(job: Job) -> Trainer:
    del sys.modules["torchao"]  # Hidden by run.py.
    from torchao.optim import CPUOffloadOptimizer

    return Trainer(job, CPUOffloadOptimizer(_trainable(job), torch.optim.AdamW, fused=True))


def fsdp2(job: Job) -> Trainer:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    join_one_rank("cuda:nccl,cpu:gloo")
    for module in (*job.blocks, job.model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    return plain(job)


def groups(job: Job) -> Trainer:
    """Diffusers' group offloading, a block at a time and with prefetching."""
    from diffusers.hooks import apply_group_offloading

    card = torch.device("cuda")
    apply_group_offloading(job.model.cpu(), card, num_blocks_per_group=1, use_stream=True)
    return plain(job)


def unsloth(job: Job) -> Trainer:
    """Unsloth's block swap of every layer, without its package's patches to the model's code."""
    spec = importlib.util.find_spec("unsloth_zoo")
    if spec is None:
        raise ModuleNotFoundError(name="unsloth_zoo")
    sys.modules["unsloth_zoo"] = importlib.util.module_from_spec(spec)
    swapping = importlib.import_module("unsloth_zoo.block_swap")
    swap = swapping.BlockSwap(job.blocks, len(job.blocks), model=job.model)
    return replace(plain(job), helper=swap)


# The peers that take no budget.
OFFLOADERS = {
    "save_on_cpu": save_on_cpu,
    "trl": trl,
    "torchao": torchao,
    "fsdp2": fsdp2,
    "groups": groups,
    "unsloth": unsloth,
    "liger": liger,
    "partitioner": partitioner,
}
