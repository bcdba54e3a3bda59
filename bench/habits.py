"""Other ways to train the same model: other optimizers, compiled blocks, and one rank of NCCL."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Lion:
    """Written by hand, as a loop over the parameters with one state each."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.momenta = {parameter: torch.zeros_like(parameter) for parameter in parameters}

    @torch.no_grad()
    def step(self) -> None:
        for parameter, momentum in self.momenta.items():
            if (gradient := parameter.grad) is not None:
                parameter.add_(momentum.lerp(gradient, 0.1).sign_(), alpha=-1e-4)
                momentum.lerp_(gradient, 0.01)

    def zero_grad(self) -> None:
        for parameter in self.momenta:
            parameter.grad = None


def join_one_rank(backend: str = "nccl") -> None:
    from torch._C._distributed_c10d import HashStore
    from torch.distributed import init_process_group

    init_process_group(backend, store=HashStore(), rank=0, world_size=1)


def ddp(model: nn.Module, _blocks: list[Any]) -> nn.Module:
    join_one_rank()
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model: nn.Module, blocks: list[Any]) -> nn.Module:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    join_one_rank()
    for module in (*blocks, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    return model


def compiled(model: Any, _blocks: list[Any]) -> Any:
    return torch.compile(model)


def compiled_blocks(model: Any, blocks: list[Any]) -> Any:
    for block in blocks:
        block.compile()
    model.loss_function = torch.compile(model.loss_function)
    return model


def nf4(model: nn.Module, blocks: list[Any]) -> nn.Module:
    """Quantizes each linear layer of the blocks with bitsandbytes."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for parent in (module for block in blocks for module in block.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                sizes = layer.in_features, layer.out_features
                small = Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
                small.weight = Params4bit(layer.weight.data, quant_type="nf4", module=small)
                setattr(parent, name, small.to("cuda"))
    return model
