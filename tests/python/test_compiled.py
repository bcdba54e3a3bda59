"""Tensors that leave and come back inside Inductor's graphs, with stock's compiled bits."""

import pytest
import torch.nn.functional as F
from halomem._torch import compat
from jobs import COPIES_ONLY, MIB, REBUILDING, WIDTH, digest, growth, in_child, steady_inductor
from torch._dynamo.utils import counters

import torch
from torch import nn

LAYERS = 10


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gain, self.dropout = nn.Parameter(torch.ones(WIDTH)), dropout
        self.up, self.gate, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        normal = x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * self.gain
        hidden = F.silu(self.gate(normal)) * self.up(normal)
        return x + self.down(F.dropout(hidden, self.dropout))


def model_on(machine, **options):
    steady_inductor()
    return nn.Sequential(*(Block(**options) for _ in range(LAYERS))).to(machine.device)


def train(machine, model, forward, share=lambda step: 1):
    def loss(step):
        return forward(machine.batch(share(step))).square().mean()

    return machine.train(model, 5, loss), counters["stats"]["unique_graphs"]


def like_stock(machine, job, config=REBUILDING):
    # The stock run fills Inductor's caches, so the other finds them warm.
    expected = machine.stock(job)
    result, stats = machine.run(job, config=config, budget=22 * machine.activation + 8 * MIB)
    assert result == expected and stats["bytes_spilled"] == 0
    return stats


@pytest.mark.quick
def test_a_whole_model_is_rebuilt_inside_its_graphs(machine):
    def job():
        model = model_on(machine)
        return train(machine, model, torch.compile(model))

    stats = like_stock(machine, job)
    assert stats["bytes_recomputed"] > max(5 * 10 * machine.activation, stats["bytes_moved"])


def test_a_whole_model_is_copied_ahead_of_need(machine):
    def job():
        model = model_on(machine)
        compiled = torch.compile(model)
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            compiled(machine.batch()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        moved, on_demand = [growth(step, "bytes_moved", "bytes_on_demand") for _ in range(4)][-1]
        assert on_demand <= moved / 10
        return model.state_dict()

    assert like_stock(machine, job, COPIES_ONLY)["bytes_moved"] > 0


def test_compiled_blocks_with_dropout(machine):
    def job():
        model = model_on(machine, dropout=0.1)
        for block in model:
            block.compile()
        return train(machine, model, model)

    assert like_stock(machine, job)["bytes_recomputed"] > 0


def test_denormals_that_are_flushed_only_in_the_forward(machine):
    def job():
        model_on(machine)
        shrunk, gradients = torch.compile(lambda x, by: (x + by) * 1e-38 * 1e38), []
        shifts = [torch.randn(WIDTH, device=machine.device).requires_grad_() for _ in range(96)]
        for _ in range(3):
            x = machine.batch()
            torch.set_flush_denormal(True)
            loss = sum(shrunk(x, shift).sin().mean() for shift in shifts)
            torch.set_flush_denormal(False)
            gradients.append(digest(torch.autograd.grad(loss, shifts)))
            assert torch.tensor(1e-39) * 2 > 0
        return gradients

    assert like_stock(machine, job)["bytes_recomputed"] > 0


def test_dynamic_shapes(machine):
    def job():
        model = model_on(machine)
        compiled = torch.compile(model, dynamic=True)
        return train(machine, model, compiled, lambda step: [1, 0.7, 1.1, 0.1, 0.9][step])

    assert like_stock(machine, job)["bytes_recomputed"] > 0


def test_results_that_the_script_keeps_and_a_second_backward(machine):
    def job():
        torch._functorch.config.donated_buffer = False
        model, seen = model_on(machine), []

        @torch.compile
        def forward(x):
            early = model[:2](x)
            return model[2:](early).square().mean(), early

        for step in range(4):
            loss, early = forward(machine.batch())
            if step != 2:
                loss.backward(retain_graph=True)
                loss.backward()
            del loss
            seen.append(digest([early, [it.grad for it in model.parameters()]]))
        return seen

    assert like_stock(machine, job)["bytes_recomputed"] > 0


def test_a_compiled_optimizer(machine):
    def job():
        model = model_on(machine)
        optimizer = torch.optim.SGD(model[-1].parameters(), 0.01, momentum=0.9)
        compiled, step = torch.compile(model), torch.compile(optimizer.step)
        for _ in range(4):
            compiled(machine.batch()).square().mean().backward()
            step()
            model.zero_grad()
        return model.state_dict()

    assert like_stock(machine, job)["bytes_recomputed"] > 0


def test_compiled_blocks_under_fsdp2(machine):
    def job():
        from torch.distributed.fsdp import fully_shard

        from torch import distributed

        backend = "nccl" if machine.device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        model, mesh = model_on(machine), distributed.init_device_mesh(machine.device, (1,))
        for block in model:
            block.compile()
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            model(machine.batch()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [it.to_local() for it in model.parameters()]

    assert like_stock(machine, job)["bytes_recomputed"] > 0


def test_a_graph_in_cpp_reads_its_tensors_unseen(machine):
    if machine.device == "cuda":
        pytest.skip("the CPU's shows the same, and needs no toolkit")

    def job():
        model = machine.mlp()
        torch._inductor.config.compile_threads = 1
        return train(machine, model, torch.compile(model, options={"cpp_wrapper": True}))

    machine.like_stock(job, budget=24 * machine.activation + 3 * MIB, moves=False)


def test_compiled_autograd(machine):
    def job():
        model = model_on(machine)[:2].bfloat16()
        loss = model(machine.batch().bfloat16()).sum()
        torch._dynamo.config.compiled_autograd = True
        torch._dynamo.config.compiled_autograd_kwargs_override = {"fullgraph": True}
        torch.compile(lambda: loss.backward())()
        return [it.grad for it in model.parameters()], counters["stats"]["unique_graphs"]

    machine.like_stock(job, moves=False)


@pytest.mark.quick
def test_a_kernel_on_the_cpu_is_repeated_only_if_its_threads_are_counted():
    def is_repeated(pragma):
        code = f"#pragma {pragma}\n{{ int tid = omp_get_thread_num(); sums[tid] += x; }}"
        return compat.describe_cpp(["const float*", "float*"], code).is_repeatable

    assert is_repeated("omp parallel num_threads(4)") and not is_repeated("omp parallel")


@pytest.mark.quick
def test_inductors_triton_kernels_are_understood_in_this_release():
    def job():
        import triton_kernels
        from torch._inductor.runtime import hints, triton_heuristics

        def describe(kernel, changed):
            device = hints.DeviceProperties("cuda", 0, multi_processor_count=132, cc=90, major=9)
            about = {"signature": {}, "device": device._replace(warp_size=32), "constants": {}}
            ours = {
                "grid_type": "Grid1D",
                "mutated_arg_names": changed,
                "autotune_pointwise": False,
            }
            make = triton_heuristics.pointwise({"x": 1024}, about, inductor_meta=ours)
            return compat.describe_triton(make(kernel))

        plain, adding = triton_kernels.as_inductors, triton_kernels.as_inductors_with_atomics
        return describe(plain, []), describe(plain, ["out_ptr0"]), describe(adding, [])

    pytest.importorskip("triton")
    reads, writes, fills = compat.Use
    assert [(list(it.uses[:3]), it.is_repeatable) for it in in_child(job)] == [
        ([writes, reads, fills], True),
        ([writes, reads, writes], True),
        ([writes, reads, writes], False),
    ]


def test_a_launcher_that_is_not_recognised_is_named_once_and_changes_no_result(machine, capfd):
    def job():
        from torch._inductor.codecache import CppPythonBindingsCodeCache as Cache
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner as Tuner

        load = Cache.load_pybinding_async.__func__
        Cache.load_pybinding_async = classmethod(getattr(load, "__wrapped__", load))
        Tuner.run = getattr(Tuner.run, "__wrapped__", Tuner.run)
        model = model_on(machine)
        return train(machine, model, torch.compile(model))

    machine.like_stock(job, moves=False, budget=22 * machine.activation + 8 * MIB)
    assert capfd.readouterr().err.count("takes addresses outside") == 1
