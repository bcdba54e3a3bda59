"""Models that are unlike a plain stack of layers, at half of their peak."""

import pytest
import transformers
from jobs import MIB

import torch
from torch import nn

VOCABULARY = 256
STEPS = 6
LAYERS = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 4}
ATTENTION = {**LAYERS, "num_attention_heads": 4}


def on_tokens(machine, auto, kind, **config):
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **config))

    def loss_of(step):
        shape = (8 * machine.scale, 96 if step < STEPS - 1 else 80)
        tokens = torch.randint(VOCABULARY, shape, device=machine.device)
        return model(input_ids=tokens, labels=tokens).loss

    return model, loss_of


def routed_experts(machine):
    sizes = {"intermediate_size": 256, "num_key_value_heads": 2, "num_local_experts": 4}
    routing = {"router_jitter_noise": 0.01, "output_router_logits": True}
    return on_tokens(
        machine, transformers.AutoModelForCausalLM, "mixtral", **ATTENTION, **sizes, **routing
    )


def skipped_layers(machine):
    return on_tokens(
        machine, transformers.AutoModelForCausalLM, "opt", **ATTENTION, ffn_dim=256, layerdrop=0.2
    )


def shared_layers(machine):
    return on_tokens(
        machine, transformers.AutoModelForMaskedLM, "albert", **ATTENTION, intermediate_size=256
    )


def encoder_and_decoder(machine):
    sizes = {"vocab_size": VOCABULARY, "d_model": 128, "d_ff": 256, "d_kv": 16, "num_layers": 2}
    return on_tokens(
        machine, transformers.AutoModelForSeq2SeqLM, "t5", **sizes, decoder_start_token_id=0
    )


def recurrent(machine):
    # On a GPU each is one operator, so it takes several to have something to give up.
    model = nn.ModuleList(nn.GRU(64, 64, 2, dropout=0.1) for _ in range(6))

    def loss_of(_):
        hidden = torch.randn(6, 256 * machine.scale, 64, device=machine.device)
        for layers in model:
            hidden = nn.functional.gelu(layers(hidden)[0])
        return hidden.square().mean()

    return model, loss_of


def weights_that_forward_updates(machine):
    def layer():
        convolution = nn.utils.parametrizations.spectral_norm(nn.Conv2d(16, 16, 3, padding=1))
        norm = nn.InstanceNorm2d(16, affine=True, track_running_stats=True)
        return nn.Sequential(convolution, norm, nn.RReLU(), nn.SiLU(inplace=True))

    model = nn.Sequential(*(layer() for _ in range(6)))
    shape = (8 * machine.scale, 16, 32, 32)
    return model, lambda _: model(torch.randn(shape, device=machine.device)).square().mean()


@pytest.mark.parametrize(
    "make",
    [
        routed_experts,
        skipped_layers,
        shared_layers,
        encoder_and_decoder,
        recurrent,
        weights_that_forward_updates,
    ],
)
def test_rebuilding_gives_the_stock_results(rebuilding, machine, make):
    def job(steps=STEPS):
        model, loss_of = make(machine)
        return machine.train(model.to(machine.device).train(), steps, loss_of)

    _, unbounded = machine.run(lambda: job(2), budget=512 * MIB * machine.scale)
    budget = unbounded["fast"]["used"]["high_water"] // 2
    rebuilding.like_stock(job, budget=budget)
