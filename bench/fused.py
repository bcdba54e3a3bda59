"""A Llama's norms and gates as custom `Function`s, as libraries of fused kernels write them."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

aten = torch.ops.aten


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, scale = aten._fused_rms_norm(x, weight.shape, weight, epsilon)
        ctx.save_for_backward(x, scale, weight)
        return result.bfloat16()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, scale, weight = ctx.saved_tensors
        arguments = gradient.float(), x, weight.shape, scale, weight, [True, True]
        return *aten._fused_rms_norm_backward(*arguments), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        return aten.silu_backward(gradient * up, gate), nn.functional.silu(gate).mul_(gradient)


def _norm(norm: Any, x: Tensor) -> Any:
    return _Norm.apply(x, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]


def _mlp(mlp: Any, x: Tensor) -> Any:
    return mlp.down_proj(_Gate.apply(mlp.gate_proj(x), mlp.up_proj(x)))  # type: ignore[no-untyped-call]


def patch(layer: Any) -> None:
    layer.mlp.forward = functools.partial(_mlp, layer.mlp)
    for norm in (layer.input_layernorm, layer.post_attention_layernorm):
        norm.forward = functools.partial(_norm, norm)
