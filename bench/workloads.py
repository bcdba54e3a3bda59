"""The training workloads. All use random weights and data, under bf16 autocast."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import fused
import habits
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    Qwen2Config,
    Qwen2ForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

import torch
from torch import Tensor, nn

VOCABULARY = 32000
SEQUENCE = 2048
_FUSED_ADAMW = functools.partial(torch.optim.AdamW, fused=True)
# GiB, a share of the stock peak like "70%", or None for the default, in which the job fits.
Budget = float | str | None


@dataclass
class Job:
    model: nn.Module
    # The repeated blocks, for peers that wrap them.
    blocks: Sequence[nn.Module]
    # The loss of a new batch, for a sequence length.
    loss: Callable[[int], Tensor]
    accumulate: int = 1
    optimizer: Callable[..., Any] = _FUSED_ADAMW
    clips: bool = False
    trains: bool = True


@dataclass
class Workload:
    build: Callable[[], Job]
    budgets: list[Budget]
    peers: list[str]
    warm_up: list[int] = field(default_factory=lambda: [SEQUENCE] * 3)
    timed: list[int] = field(default_factory=lambda: [SEQUENCE] * 5)
    # Whether its lengths vary. cuDNN compiles kernels for some, which later processes find on disk.
    needs_rehearsal: bool = False
    # The further steps of warm-up that halomem gets.
    settling: int = 0


def _llama(
    shape: tuple[int, int, int, int, int],
    batch: int,
    *,
    checkpointed: bool = False,
    lora: bool = False,
    is_half: bool = False,
    accumulate: int = 1,
    cache: bool = False,
    habit: Callable[[Any, list[Any]], Any] | None = None,
) -> Job:
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    sizes = dict(zip(names.split(), shape, strict=True))
    config = LlamaConfig(vocab_size=VOCABULARY, use_cache=cache, **sizes)
    with torch.device("cuda"):
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16 if is_half else None)
    blocks = list(model.model.layers)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if habit is not None:
        model = habit(model, blocks)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    return Job(model.train(), blocks, _predicting(model, batch), accumulate)


def _small() -> Job:
    return _llama((768, 2048, 12, 12, 12), batch=2)


def _activations(habit: Callable[[Any, list[Any]], Any] | None = None) -> Job:
    return _llama((2048, 8192, 16, 32, 8), batch=8, habit=habit)


def _long() -> Job:
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return Job(model.train(), list(model.model.layers), _predicting(model, 1, 32768))


def _cached() -> Job:
    return _llama((2048, 8192, 16, 32, 8), batch=8, cache=True)


def _fused() -> Job:
    job = _activations()
    for layer in job.blocks:
        fused.patch(layer)
    return job


def _gpt2() -> Job:
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(n_embd=1280, n_layer=36, n_head=20, use_cache=False))
    return Job(model.train(), list(model.transformer.h), _predicting(model, 8, 1024))


def _bert() -> Job:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    with torch.device("cuda"):
        model = BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, num_hidden_layers=24, **sizes))
    return Job(model.train(), list(model.bert.encoder.layer), _predicting(model, 64, 512))


def _moe() -> Job:
    """The experts' loads differ in each step."""
    config = MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=12,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = MixtralForCausalLM(config)
    return Job(model.train(), list(model.model.layers), _predicting(model, 8))


def _t5() -> Job:
    sizes = {"d_model": 1024, "d_ff": 4096, "num_layers": 24, "num_heads": 16}
    config = T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = T5ForConditionalGeneration(config)
    blocks = [*model.encoder.block, *model.decoder.block]
    return Job(model.train(), blocks, _predicting(model, 8, 512))


def _predicting(
    model: nn.Module, batch: int, fixed_length: int | None = None
) -> Callable[[int], Tensor]:
    def loss(length: int) -> Tensor:
        tokens = torch.randint(VOCABULARY, (batch, fixed_length or length), device="cuda")
        result: Tensor = model(input_ids=tokens, labels=tokens).loss
        return result

    return loss


def _vit() -> Job:
    from torchvision.models import vit_l_16

    with torch.device("cuda"):
        model = vit_l_16()
    return Job(model, list(model.encoder.layers), _classifying(model, batch=128))


def _classifying(model: nn.Module, batch: int) -> Callable[[int], Tensor]:
    def loss(_length: int) -> Tensor:
        images = torch.randn(batch, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
        labels = torch.randint(1000, (batch,), device="cuda")
        return nn.functional.cross_entropy(model(images), labels)

    return loss


def _state(habit: Callable[[Any, list[Any]], Any] | None = None) -> Job:
    return _llama((3072, 8192, 28, 24, 8), batch=4, checkpointed=True, accumulate=4, habit=habit)


def _big() -> Job:
    return _llama((4096, 11008, 32, 32, 32), batch=4, checkpointed=True, accumulate=2)


def _frozen(habit: Callable[[Any, list[Any]], Any] | None = None) -> Job:
    shape = (4096, 11008, 32, 32, 32)
    return _llama(shape, batch=4, checkpointed=True, lora=True, is_half=True, habit=habit)


def in_full(layers: int) -> Job:
    """A Llama of bf16 weights that are all trained, with 0.2 billion of them in each layer."""
    shape = (4096, 11008, layers, 32, 32)
    return _llama(shape, batch=4, checkpointed=True, is_half=True, accumulate=4)


def _sft() -> Job:
    """Each batch is padded to its longest sequence, whatever length it is asked for."""
    config = Qwen2Config(
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = Qwen2ForCausalLM._from_config(config, dtype=torch.bfloat16)
    dice = random.Random(0)

    def loss(_length: int) -> Tensor:
        lengths = torch.tensor([dice.randint(256, SEQUENCE) for _ in range(4)])
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).cuda()
        tokens = torch.randint(config.vocab_size, mask.shape, device="cuda")
        labels = tokens.masked_fill(~mask, -100)
        result: Tensor = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
        return result

    return Job(model.train(), list(model.model.layers), loss, accumulate=2, clips=True)


def _flux(*, trains: bool = True) -> Job:
    from diffusers import FluxTransformer2DModel
    from peft import LoraConfig

    # With cuDNN's attention, stock PyTorch 2.11 gives NaN here or crashes.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = FluxTransformer2DModel().requires_grad_(False)
        places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(64.0)] * 2)
    torch.set_default_dtype(torch.float32)
    if trains:
        model.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v"]))
        model.enable_gradient_checkpointing()

    def loss(_length: int) -> Tensor:
        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

        latents, text, pooled = noise(1, 4096, 64), noise(1, 512, 4096), noise(1, 768)
        velocity = model(latents, text, pooled, noise(1).abs(), places, places[:512] * 0).sample
        return nn.functional.mse_loss(velocity.float(), latents.float())

    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    return Job(model.train(trains), blocks, loss, trains=trains)


def _resnet() -> Job:
    from torchvision.models import resnet152

    with torch.device("cuda"):
        model = resnet152().to(memory_format=torch.channels_last)
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return Job(model, blocks, _classifying(model, batch=256))


# Libraries build kernels for each new length, so all are seen once before the long step.
_LENGTHS = list(range(640, 1345, 64))

WORKLOADS = {
    "small": Workload(_small, [None], [], warm_up=[256] * 10, timed=[256] * 60),
    "activations": Workload(
        _activations, [None, 46.8, 41.6, "70%", 26, 16], ["checkpoint", "save_on_cpu", "trl"]
    ),
    "blocks": Workload(
        lambda: _activations(habits.compiled_blocks), [26, 20], ["checkpoint", "partitioner"]
    ),
    "whole": Workload(lambda: _activations(habits.compiled), [34, 26], ["partitioner"]),
    "cached": Workload(_cached, [26], []),
    "fused": Workload(_fused, ["90%", "70%", "50%"], ["checkpoint"]),
    "gpt2": Workload(_gpt2, ["90%", "70%", "50%"], ["checkpoint"]),
    "bert": Workload(_bert, ["90%", "70%", "50%"], ["checkpoint"]),
    "vit": Workload(_vit, ["90%", "70%", "50%"], ["checkpoint"]),
    "moe": Workload(_moe, ["90%", "70%", "50%"], ["checkpoint"]),
    "t5": Workload(_t5, ["90%", "70%", "50%"], ["checkpoint"]),
    "resnet": Workload(_resnet, ["90%", "70%", 11.2], ["checkpoint", "save_on_cpu"]),
    "varlen": Workload(
        _activations,
        [40],
        [],
        warm_up=[*random.Random(0).sample(_LENGTHS, len(_LENGTHS)), 3072],
        timed=random.Random(1).sample(_LENGTHS, len(_LENGTHS)),
    ),
    "outlier": Workload(_activations, [40], ["checkpoint"], [1024] * 6, [3072], True),
    "state": Workload(_state, [34, 24], ["torchao"]),
    "state-foreach": Workload(
        lambda: replace(_state(), optimizer=torch.optim.AdamW, clips=True), [34], []
    ),
    "state-lion": Workload(lambda: replace(_state(), optimizer=habits.Lion), [24], []),
    "state-blocks": Workload(lambda: _state(habits.compiled_blocks), [24], []),
    "state-ddp": Workload(lambda: _state(habits.ddp), [34], []),
    "state-fsdp": Workload(lambda: _state(habits.fsdp), [24], []),
    "big": Workload(_big, [76], []),
    "frozen": Workload(_frozen, [7], ["fsdp2", "unsloth"]),
    "qlora": Workload(lambda: _frozen(habits.nf4), ["50%"], []),
    "flux": Workload(_flux, [14, 8], []),
    "flux-forward": Workload(lambda: _flux(trains=False), [14, 8], ["groups"]),
    "sft": Workload(
        _sft, [44, 35, 26, 16], ["checkpoint", "liger"], [SEQUENCE] * 4, [SEQUENCE] * 12, True
    ),
    "long": Workload(_long, [24, 16, 14], ["liger"]),
}
# Where weights or state move, the plan and the heap's layout take longer to settle. Where the
# layout never repeats, the runtime turns to clearing after eight steps.
for _name, _workload in WORKLOADS.items():
    if _name.startswith(("state", "big", "frozen", "qlora", "flux")):
        _workload.settling = 3 if _name == "frozen" else 6
