"""Saved tensors that are dropped and rebuilt."""

import _thread
import json
import random
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial
from operator import methodcaller

import halomem
import pytest
import torch.nn.functional as F
import transformers
from halomem import _native
from jobs import (
    COPIES_ONLY,
    MIB,
    REBUILDING,
    WIDTH,
    digest,
    figure,
    finished,
    growth,
    in_use,
)
from torch.utils.checkpoint import checkpoint

import torch
from torch import nn


def images(x):
    return x.view(-1, 4, 4, 8).permute(0, 3, 1, 2)


def operators(device):
    weight, bias = (torch.randn(WIDTH, device=device, requires_grad=True) for _ in range(2))
    matrix = torch.randn(WIDTH, WIDTH, device=device, requires_grad=True)
    kernel = torch.randn(8, 8, 3, 3, device=device, requires_grad=True)
    batch_norm, group_norm = nn.BatchNorm2d(8).to(device), nn.GroupNorm(2, 8).to(device)
    unary = "relu gelu silu mish elu leaky_relu hardswish softplus tanh sigmoid relu6"
    return {
        **{name: getattr(F, name) for name in unary.split()},
        "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
        "in place": lambda x: (x * 3).add_(x).relu_(),
        "gate": lambda x: F.silu(x) * x,
        "numbers": lambda x: (1.5 + x) * 2 + 1 - 0.25,
        "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 2, 64, 64)] * 3),
        "causal attention": lambda x: F.scaled_dot_product_attention(
            *[x.view(-1, 2, 64, 64).bfloat16()] * 3, is_causal=True
        ),
        "casts": lambda x: x.bfloat16().float(),
        "rotation": lambda x: torch.cat((-x[..., 64:], x[..., :64]), -1) * weight + x,
        "halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
        "transposed copy": lambda x: x.t().contiguous(),
        "softmax": lambda x: x.softmax(-1),
        "layer norm": lambda x: F.layer_norm(x, (WIDTH,), weight, bias, eps=0.01),
        "bare layer norm": lambda x: F.layer_norm(x, (WIDTH,)),
        "rms norm": lambda x: F.rms_norm(x, (WIDTH,), weight, eps=0.02),
        "batch norm": lambda x: batch_norm(images(x)),
        "group norm": lambda x: group_norm(x.view(-1, 8, 4, 4)),
        "dropout": lambda x: F.dropout(x, 0.3),
        "noise": lambda x: x + torch.randn_like(x) * torch.rand_like(x),
        "linear": lambda x: F.linear(x, matrix, bias),
        "convolution": lambda x: F.conv2d(images(x), kernel, padding=1),
    }


class Opaque(torch.autograd.Function):
    """No operator that can be replayed makes its result."""

    forward = staticmethod(lambda _, x: torch._foreach_mul([x], 1)[0])
    backward = staticmethod(lambda _, gradient: gradient)


@pytest.mark.quick
def test_each_common_operator_is_rebuilt(rebuilding, machine):
    def job():
        failed, gradients = [], []
        for name, operator in operators(machine.device).items():
            # A file name of its own gives each operator sites of its own.
            line = compile("(x.cos().sum(), operator(x).sin().sum())", name, "eval")
            for _ in range(3):
                before = figure("bytes_recomputed")
                x = machine.batch().requires_grad_()
                # The input can't be rebuilt, and the filler leaves no room for the rest.
                losses = eval(line, {"operator": operator, "x": Opaque.apply(x)})
                filler = [machine.batch() for _ in range(10)]
                ballast = [tensor.requires_grad_().sin().sum() for tensor in filler]
                del filler, ballast
                sum(losses).backward()
            gradients.append(digest(x.grad))
            if _native.open_devices() and figure("bytes_recomputed") == before:
                failed.append(name)
        assert failed == []
        return gradients

    rebuilding.like_stock(job, budget=13 * machine.activation)


def test_a_number_that_changes_in_each_step_and_an_input_that_is_saved_only_widened(
    rebuilding, machine
):
    def job():
        gradients = []
        for step in range(5):
            before = figure("bytes_recomputed")
            x = machine.batch(2).bfloat16().requires_grad_()
            filler = [Opaque.apply(x).sin().sum()]
            narrow = Opaque.apply(x)
            loss = narrow.float().cos().sum() + (narrow + step).sin().sum()
            del narrow
            filler += [Opaque.apply(x).sin().sum() for _ in range(14)]
            sum(filler, loss).backward()
            gradients.append(digest(x.grad))
            del filler, loss
        assert figure("bytes_recomputed") > before or not _native.open_devices()
        return gradients

    rebuilding.like_stock(job, budget=13 * machine.activation)


def language_model(machine, kind):
    sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = {
        "llama": lambda: transformers.LlamaConfig(intermediate_size=192, **sizes),
        "gpt2": lambda: transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes),
    }[kind]()
    return transformers.AutoModelForCausalLM.from_config(config).to(machine.device).train()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_transformer_with_its_cache_dropout_and_new_lengths(rebuilding, machine, kind):
    def job():
        model = language_model(machine, kind)

        def loss_of(step):
            length = [64, 64, 64, 56, 72, 60][step]
            tokens = torch.randint(128, (8 * machine.scale, length), device=machine.device)
            with torch.autocast(machine.device, torch.bfloat16, enabled=kind == "llama"):
                output = model(input_ids=tokens, labels=tokens, use_cache=True)
            assert output.past_key_values.get_seq_length() == length
            return output.loss

        return machine.train(model, 6, loss_of)

    rebuilding.like_stock(job, budget=32 * machine.activation + 3 * MIB)


def test_what_backward_gets_has_stocks_bits_with_the_default_kernels(rebuilding, machine):
    """Their gradients differ from run to run on a GPU, but their forward does not."""

    def job():
        torch.use_deterministic_algorithms(False)
        model, seen = language_model(machine, "llama"), []

        def look(node, _):
            names = [name for name in dir(node) if name.startswith("_saved_")]
            saved = [getattr(node, name) for name in names]
            # Attention pads its statistics, and leaves its seeds unset without dropout.
            large = [it for it in saved if torch.is_tensor(it) and it.dim() > 1]
            seen.extend(digest([it for it in large if it.numel() >= 512 * 16]))

        for _ in range(4):
            tokens = torch.randint(128, (8 * machine.scale, 64), device=machine.device)
            with torch.autocast(machine.device, torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            waiting, nodes = [loss.grad_fn], set()
            while waiting:
                if (node := waiting.pop()) is not None and node not in nodes:
                    nodes.add(node)
                    waiting += [it for it, _ in node.next_functions]
            hooks = [node.register_prehook(partial(look, node)) for node in nodes]
            loss.backward()
            for hook in hooks:
                hook.remove()
        assert len(seen) > 300
        return seen

    rebuilding.like_stock(job, budget=16 * machine.activation + 3 * MIB)


@pytest.mark.parametrize("config", [REBUILDING, COPIES_ONLY], ids=lambda path: path.stem)
def test_accumulated_batches_of_any_length_move_little_on_demand(machine, config):
    def job():
        model, dice = language_model(machine, "llama"), random.Random(0)
        optimizer = torch.optim.AdamW(model.parameters())

        def train(steps):
            for _ in range(steps):
                for length in [dice.randint(64, 128) for _ in range(2)]:
                    tokens = torch.randint(128, (8 * machine.scale, length), device=machine.device)
                    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        train(4)
        late, *spared = growth(
            lambda: train(6), "bytes_on_demand", "bytes_written_back", "bytes_recomputed"
        )
        assert late <= sum(spared) / 10, (late, spared)
        return model.state_dict()

    machine.like_stock(job, budget=56 * machine.activation + 3 * MIB, config=config)


def test_an_operator_warns_once(rebuilding, machine):
    def job():
        torch.set_warn_always(True)
        counts = []
        for _ in range(3):
            x = first = machine.batch().requires_grad_()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for _ in range(24):
                    x = (x * (x.detach() * 1j).exp().float()).sin()
                x.sum().backward()
            counts.append(sum("imaginary part" in str(it.message) for it in caught))
        assert counts == [24] * 3
        return first.grad

    rebuilding.like_stock(job, budget=24 * machine.activation)


def test_what_is_made_from_a_running_statistic_outlives_its_update(rebuilding, machine):
    def job():
        norm, gradients = nn.BatchNorm1d(WIDTH).to(machine.device), []
        for _ in range(3):
            x = first = machine.batch().requires_grad_()
            for _ in range(24):
                x = (x + norm.running_mean).cos().cos()
            # No schema declares this write.
            norm(machine.batch() + 5)
            gradients.append(digest(torch.autograd.grad(x.sum(), first)))
        return gradients

    rebuilding.like_stock(job, budget=24 * machine.activation)


def test_side_effects_happen_once(rebuilding, machine):
    def job():
        calls = []

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.count = nn.BatchNorm1d(WIDTH), 0

            def forward(self, x):
                self.count += 1
                calls.append("forward")
                return F.dropout(self.norm(x), 0.1) * self.count

        model = machine.mlp(8, Block)
        model[3].register_forward_hook(lambda *_: calls.append("hook"))
        return machine.train(model, 4), calls, torch.rand(1, device=machine.device)

    rebuilding.like_stock(job)


def test_the_users_own_checkpoints_run_as_they_would(rebuilding, machine):
    def job():
        model, calls = machine.mlp(18), []
        first, middle, last = model[:3], model[3:6], model[6:]
        model[4].register_forward_pre_hook(lambda *_: calls.append(1))

        def loss_of(_):
            hidden = checkpoint(middle, first(machine.batch()), use_reentrant=False)
            return last(hidden).square().mean()

        return machine.train(model, 4, loss_of), len(calls)

    rebuilding.like_stock(job, budget=machine.budget + 2 * MIB)


@pytest.mark.quick
@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_large_checkpoint_recomputes_is_dropped_too(rebuilding, machine, reentrant):
    def job():
        model, calls = machine.mlp(), []
        model[4].register_forward_pre_hook(lambda *_: calls.append(1))

        def loss_of(_):
            x = machine.batch().requires_grad_()
            return checkpoint(model, x, use_reentrant=reentrant).square().mean()

        return machine.train(model, 4, loss_of), len(calls)

    stats = rebuilding.like_stock(job, budget=machine.budget + 4 * machine.activation)
    assert stats["bytes_recomputed"] > stats["bytes_moved"]


def test_a_large_checkpoint_allows_and_refuses_what_it_did(rebuilding, machine):
    def job():
        model, widths = machine.mlp(), iter([WIDTH, WIDTH - 1])

        def overwriting(x):
            hidden = model(x) * 2
            factors = machine.batch().view(-1, WIDTH, WIDTH)
            result = hidden.sin().view_as(factors) * factors
            hidden.add_(1)
            factors.transpose_(1, 2)
            return result.cos()

        def unsteady(x):
            return model(x)[:, : next(widths)].sin().sum()

        for _ in range(3):
            checkpoint(overwriting, machine.batch(), use_reentrant=False).sum().backward()
        with pytest.raises(torch.utils.checkpoint.CheckpointError, match="different metadata"):
            checkpoint(unsteady, machine.batch(), use_reentrant=False).backward()
        return [parameter.grad for parameter in model.parameters()]

    rebuilding.like_stock(job, budget=machine.budget + 4 * machine.activation)


def test_the_activations_of_a_sharded_model(rebuilding, machine):
    def job():
        from torch.distributed.fsdp import fully_shard

        distributed = torch.distributed
        backend = "nccl" if machine.device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        model = machine.mlp(8, extra=lambda: nn.LayerNorm(WIDTH))
        mesh = distributed.init_device_mesh(machine.device, (1,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)

        def step():
            model(machine.batch()).square().mean().backward()

        for _ in range(3):
            step()
        [rebuilt] = growth(step, "bytes_recomputed")
        assert rebuilt >= 8 * machine.activation or not _native.open_devices()
        return [parameter.grad.to_local() for parameter in model.parameters()]

    rebuilding.like_stock(job)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_without_cudnn(rebuilding, machine, layout, dtype, affine):
    def job():
        torch.backends.cudnn.enabled = False
        norms = [nn.BatchNorm2d(8, affine=affine).to(machine.device) for _ in range(12)]
        gradients = []
        for _ in range(3):
            x = first = images(machine.batch(4 / dtype.itemsize)).to(dtype, memory_format=layout)
            first.requires_grad_()
            for norm in norms:
                x = norm(x).sin()
            x.sum().backward()
            gradients.append(first.grad)
        return gradients, [norm.state_dict() for norm in norms]

    rebuilding.like_stock(job, budget=machine.budget + 4 * machine.activation)


class Overwrite(torch.autograd.Function):
    """Uses what it saved as its workspace, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        torch._C.TensorBase.data.__get__(ctx.saved_tensors[0]).zero_()
        return gradient * 2


@pytest.mark.parametrize("write", ["rounding", "late rounding", "no_grad", "workspace"])
def test_a_tensor_that_is_not_what_its_node_computed(rebuilding, machine, write):
    def job():
        model = machine.mlp()

        def loss_of(step):
            x, extra = machine.batch(), 0
            for linear, *_ in model:
                before = linear(x) + x
                x = before + before
                if write == "rounding" or (write == "late rounding" and step >= 3):
                    x.data.round_()
                elif write == "no_grad" and step >= 3:
                    with torch.no_grad():
                        x.round_()
                x = x.sin()
                if write == "workspace":
                    extra = extra + Overwrite.apply(before).mean()
            return x.square().mean() + extra

        return machine.train(model, 5, loss_of)

    rebuilding.like_stock(job)


@pytest.mark.parametrize("write", ["data", "bias", "fused step", "input"])
def test_an_input_that_changes_between_forward_and_backward(rebuilding, machine, write):
    def job():
        model = machine.mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
        for step in range(5):
            x = machine.batch()
            loss = model(x).square().mean()
            if step == 3 and write == "data":
                for parameter in model.parameters():
                    parameter.data.mul_(2)
            elif step == 3 and write == "bias":
                with torch.no_grad():
                    model[0][0].bias.add_(1)
            elif step == 3 and write == "fused step":
                optimizer.step()
            elif step == 3:
                x.data.add_(1)
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    rebuilding.like_stock(job)


@pytest.mark.parametrize("ahead", [1, 3])
def test_weights_that_change_while_a_graph_waits_leave_no_copies_in_the_way(heavy, ahead):
    def job():
        model = heavy.model()
        losses = [heavy.loss(model, heavy.width) for _ in range(ahead)]
        for _ in range(8):
            losses.append(heavy.loss(model, heavy.width))
            losses.pop(0).backward()
            for weight in model.parameters():
                weight.data.sub_(weight.grad)
                weight.grad = None
            halomem.step()
        return model.state_dict()

    recent = heavy.like_stock(job, config=REBUILDING)["recent"]
    assert recent["bytes_recomputed"] > 0 and recent["bytes_across_link"] == 0


def test_data_inside_torch_func_with_and_without_recipes_on_offer(rebuilding, machine):
    def job():
        model, results = machine.mlp(), []
        gradient = torch.func.grad(lambda x: (x * x.data).sum())
        for _ in range(5):
            loss = model(machine.batch()).square().mean()
            results.append(gradient(torch.randn(4, device=machine.device)))
            loss.backward()
            results.append(gradient(torch.randn(4, device=machine.device)))
        return results, [parameter.grad for parameter in model.parameters()]

    rebuilding.like_stock(job)


@pytest.mark.parametrize("first_step", [0, 3])
def test_weights_that_are_freed_between_their_uses(rebuilding, machine, first_step):
    """As FSDP does it. The norms' weights are saved, and the biases of the others are not."""

    def job():
        model = machine.mlp(extra=lambda: nn.LayerNorm(WIDTH))
        values = {p: p.detach().clone().untyped_storage() for p in model.parameters()}
        storages = {p: p.untyped_storage() for p in model.parameters()}

        def free(block):
            for parameter in block.parameters():
                storages[parameter].resize_(0)

        def refill(block):
            for parameter in block.parameters():
                storages[parameter].resize_(parameter.nbytes).copy_(values[parameter])

        for step in range(6):
            x = machine.batch()
            for block in model:
                x = block(x)
                if step >= first_step:
                    free(block)
                    x.register_hook(lambda _, block=block: refill(block))
            x.square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    rebuilding.like_stock(job)


def test_a_part_of_the_graph_that_is_freed_first(rebuilding, machine):
    def job():
        model, head, results = machine.mlp(), machine.mlp(2), []
        for _ in range(4):
            hidden = model(machine.batch())
            late = head(hidden).sum()
            hidden.sum().backward()
            del hidden
            results.append(digest(torch.autograd.grad(late, head.parameters())))
        return results

    rebuilding.like_stock(job)


def test_a_traced_job_replays(rebuilding, machine, tmp_path):
    trace = tmp_path / "job.trace"
    stats = rebuilding.like_stock(lambda: machine.train(machine.mlp(), 5), trace=trace)
    replayed = json.loads(
        finished([sys.executable, "-m", "halomem", "replay", trace, "--json"]).stdout
    )
    assert len(replayed["steps"]) == 5 and replayed["peak_live_bytes"] > stats["fast"]["budget"]


def test_saving_on_a_thread_with_no_python_frame(rebuilding, machine):
    """As a GPU's backward does under `create_graph`."""

    def job():
        for _ in range(4):
            x, results = machine.batch().requires_grad_(), []
            hidden = machine.mlp()(x)
            # Built-in calls alone: push our hooks, save a tensor, and pop them.
            hooks = partial(
                torch._C._autograd._push_saved_tensors_default_hooks, _native.pack, _native.unpack
            )
            calls = [hooks, hidden.sin, torch._C._autograd._pop_saved_tensors_default_hooks]
            calls = calls if _native.open_devices() else [int, hidden.sin, int]
            _thread.start_new_thread(results.extend, (map(methodcaller("__call__"), calls),))
            for _ in range(2000):
                time.sleep(0.01 * (len(results) < 3))
            results[1].sum().backward()
        return x.grad

    rebuilding.like_stock(job)


def test_dropped_graphs_leave_nothing_behind(rebuilding, machine):
    def job():
        model, blocks = machine.mlp(), []
        machine.train(model, 3)
        for _ in range(4):
            model(machine.batch())
            blocks.append(figure("fast") and figure("fast")["blocks"]["current"])
        return len(set(blocks))

    rebuilding.like_stock(job)


@pytest.mark.quick
def test_a_loop_that_feeds_its_output_back_in_keeps_no_old_graph(rebuilding, machine):
    def job():
        model, x, used = machine.mlp(), machine.batch(), []
        for _ in range(40):
            y = model(x)
            x = x + 0.1 * y.detach()
            used.append(in_use() if _native.open_devices() else 0)
        assert max(used) <= 2 * 26 * machine.activation + machine.budget
        y.sum().backward()
        return x, [it.grad for it in model.parameters()]

    rebuilding.like_stock(job)


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(rebuilding, machine, seed):
    def job():
        choose = random.Random(seed)
        table = {**operators(machine.device), "sum": None, "product": None}
        layers = [
            (choose.choice(list(table)), choose.randrange(1, 4), choose.random() < 0.3)
            for _ in range(40)
        ]
        gradients = []
        for step in range(5):
            x = machine.batch().requires_grad_()
            values = [x] * 3
            for name, back, squash in layers:
                y, other = values[-1], values[-back]
                y = table[name](y) if table[name] else y + other if name == "sum" else y * other
                y = y.reshape(x.shape).float()
                values = [*values[-2:], y.sin() if squash or name == "product" else y]
            loss = values[-1].sin().mean()
            del values, y, other
            if step == 3:
                loss.backward(retain_graph=True)
            loss.backward()
            gradients.append(digest(x.grad))
        return gradients

    rebuilding.like_stock(job)


def test_with_weights_that_move_too(rebuilding, machine):
    def job():
        width = 1024 if machine.device == "cuda" else 256
        with torch.device(machine.device):
            blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(24)]
        model = nn.Sequential(*blocks)

        def loss_of(_):
            return model(torch.randn(width, width, device=machine.device)).square().mean()

        return machine.train(model, 5, loss_of)[1]

    weight = (4 if machine.device == "cuda" else 1 / 4) * MIB
    stats = rebuilding.like_stock(job, budget=int(40 * weight))
    assert any(site["name"].endswith("(state)") and site["bytes_moved"] for site in stats["sites"])


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("when", ["always", "forward", "backward"])
def test_a_kernel_that_the_script_puts_in_pytorchs_place_never_runs_twice(rebuilding, when):
    machine, calls = rebuilding.machine, []

    def tanh(x):
        calls.append(len(calls))
        return x.clamp(-1, 1)

    @contextmanager
    def replaced(*times):
        with torch.library._scoped_library("aten", "IMPL") as library:
            if when in times:
                library.impl("tanh", tanh, machine.device.upper())
            yield

    def job():
        model = machine.mlp(extra=nn.Tanh)
        with replaced("always"):
            for _ in range(4):
                with replaced("forward"):
                    loss = model(machine.batch()).square().mean()
                with replaced("backward"):
                    loss.backward()
        return calls, [it.grad for it in model.parameters()]

    rebuilding.like_stock(job)
