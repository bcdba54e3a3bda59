"""Whole training runs give stock PyTorch's bits."""

from datetime import timedelta

import halomem
import pytest
from halomem import _native
from jobs import COPIES_ONLY, MIB, VERIFYING, WIDTH, in_thread
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import torch
from torch import nn


def llama(machine):
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_dropout=0.1,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config).to(machine.device)


def llama_loss(machine, model, length=128):
    tokens = torch.randint(256, (8 * machine.scale, length), device=machine.device)
    with torch.autocast(machine.device, torch.bfloat16, enabled=machine.device == "cuda"):
        return model(input_ids=tokens, labels=tokens).loss


def llama_budget(machine):
    return 14 * MIB if machine.device == "cpu" else 256 * MIB


@pytest.mark.parametrize("policy", _native.policies())
def test_ten_steps_of_a_llama_under_each_policy(machine, policy):
    def job():
        model = llama(machine)
        return machine.train(model, 10, lambda _: llama_loss(machine, model))

    moves = policy not in ("prefer-fast", "slow-only", "interleave")
    stats = machine.like_stock(
        job, moves, policy=policy, budget=llama_budget(machine), config=COPIES_ONLY
    )
    assert stats["slow"]["used"]["high_water"] > 0
    assert stats["steps"] == 10
    if moves:
        assert stats["bytes_spilled"] == 0
    if policy == "halo":
        assert stats["bytes_on_demand"] < stats["bytes_moved"] / 2


def test_ten_steps_of_a_llama_that_rebuilds(rebuilding, machine):
    def job():
        model = llama(machine)
        return machine.train(model, 10, lambda _: llama_loss(machine, model))

    rebuilding.like_stock(job, budget=llama_budget(machine))


@pytest.mark.parametrize("delayed", ["write-back", "fetch", "compute"])
def test_a_slow_stream_changes_nothing(machine, delayed):
    if delayed == "compute" and machine.device == "cpu":
        pytest.skip("a CPU computes in the calling thread")

    def job():
        model = machine.mlp()
        if _native.open_devices():
            delays = [
                timedelta(milliseconds=5 * (delayed == name)) for name in ("write-back", "fetch")
            ]
            _native.delay_copies(0, *delays)

        def dawdle(_module, _inputs, output):
            torch.cuda._sleep(5_000_000)
            output.register_hook(lambda _: torch.cuda._sleep(5_000_000))

        if delayed == "compute":
            for block in model:
                block[0].register_forward_hook(dawdle)
        return machine.train(model)

    machine.like_stock(job)


def test_a_loop_on_a_side_stream(gpu):
    def job():
        model, side = gpu.mlp(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = gpu.train(model)
        side.synchronize()
        return result

    gpu.like_stock(job)


def test_record_stream_keeps_a_block_from_reuse(gpu):
    def job():
        model, side, sums = gpu.mlp(), torch.cuda.Stream(), []

        def loss_of(_):
            batch = gpu.batch()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(100_000_000)
                sums.append(batch.sum())
            batch.record_stream(side)
            del batch
            return model(gpu.batch()).square().mean()

        result = gpu.train(model, 4, loss_of)
        side.synchronize()
        return result, sums

    gpu.like_stock(job)


def test_evaluation_and_generation_leave_the_plan_standing(machine):
    def job():
        model, on_demand = llama(machine), []

        def loss_of(step):
            if step in (0, 4):
                model.eval()
                prompt = torch.ones(2, 4, dtype=torch.long, device=machine.device)
                with torch.inference_mode():
                    generated.append(model.generate(prompt, max_new_tokens=4).tolist())
                generated.append(llama_loss(machine, model, 96).item())
                model.train()
            if _native.open_devices():
                on_demand.append(halomem.stats()["bytes_on_demand"])
            return llama_loss(machine, model)

        generated = []
        result = machine.train(model, 6, loss_of)
        if on_demand:
            assert on_demand[5] - on_demand[4] < (on_demand[1] - on_demand[0]) / 3
        return result, generated

    machine.like_stock(job, budget=llama_budget(machine), config=COPIES_ONLY)


def test_a_new_length_each_step_and_an_outlier(machine):
    def job():
        model, shares = machine.mlp(), [0.3, 0.71, 0.52, 3.0, 0.9, 0.43, 1.1]
        return machine.train(model, 7, lambda step: model(machine.batch(shares[step])).sum())

    machine.like_stock(job)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_with_dropout_and_batch_norm(machine, reentrant):
    def job():
        model = machine.mlp(24, lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)))

        def loss_of(_):
            x = machine.batch().requires_grad_()
            for index, block in enumerate(model):
                x = checkpoint(block, x, use_reentrant=reentrant) if index % 4 else block(x)
            return x.square().mean()

        return machine.train(model, 3, loss_of)

    machine.like_stock(job)


def test_an_encoder_decoder(machine):
    def job():
        model = nn.Transformer(64, 4, 2, 2, 128, batch_first=True).to(machine.device)

        def loss_of(_):
            source, target = torch.randn(2, 16 * machine.scale, 32, 64, device=machine.device)
            return model(source, target).square().mean()

        return machine.train(model, 3, loss_of)

    machine.like_stock(job, budget=(8 if machine.device == "cpu" else 128) * MIB)


def test_a_convolutional_net_in_channels_last(machine):
    def job():
        def block():
            layers = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
            return nn.Sequential(*layers)

        model = nn.Sequential(*[block() for _ in range(14)])
        model.to(machine.device, memory_format=torch.channels_last)

        def loss_of(_):
            images = machine.batch().view(-1, 16, 16, 16).permute(0, 3, 1, 2)
            return model(images).square().mean()

        return machine.train(model, 3, loss_of)

    machine.like_stock(job)


def test_verify_passes_sound_moves_of_activations(machine):
    machine.like_stock(lambda: machine.train(machine.mlp(), 5), config=VERIFYING)


def test_tied_weights(machine):
    def job():
        model = machine.mlp()
        for block in model[1:]:
            block[0].weight = model[0][0].weight
        result = machine.train(model)
        assert len({block[0].weight.data_ptr() for block in model}) == 1
        return result

    machine.like_stock(job)


def test_gradient_accumulation_is_planned(machine):
    def job():
        model = machine.mlp()

        def loss_of(_):
            for _ in range(2):
                model(machine.batch()).sum().backward()
            return model(machine.batch()).sum()

        return machine.train(model, 5, loss_of)

    stats = machine.like_stock(job, config=COPIES_ONLY)
    assert stats["bytes_on_demand"] < stats["bytes_moved"] / 3


def test_training_in_another_thread(machine):
    def job():
        return in_thread(lambda: machine.train(machine.mlp()))

    assert machine.like_stock(job)["bytes_spilled"] == 0
