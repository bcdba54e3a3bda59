"""PyTorch features that a replaced allocator or hooks tend to break."""

import ctypes
import threading
import time
from functools import partial

import halomem
import pytest
from halomem import _native
from jobs import MIB, REBUILDING, growth
from torch._dynamo.utils import counters

import torch
from torch import nn


class GraphBreak(nn.Module):
    @torch.compiler.disable(recursive=False)
    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_makes_the_same_graphs_and_results(machine, backend):
    def job():
        torch._inductor.config.compile_threads = 1
        parts = [machine.mlp(4), GraphBreak(), machine.mlp(4), GraphBreak(), machine.mlp(4)]
        model = nn.ModuleList(parts)

        @torch.compile(backend=backend)
        def forward(x):
            return parts[4](parts[3](parts[2](parts[1](parts[0](x))))).square().mean()

        result = machine.train(model, 3, lambda _: forward(machine.batch()))
        assert counters["stats"]["unique_graphs"] == 3
        return result

    machine.like_stock(job)


@pytest.mark.quick
def test_a_compiled_optimizer_step_and_a_compiled_func_grad(machine):
    def job():
        model = machine.mlp()
        step = torch.compile(torch.optim.SGD(model.parameters(), lr=0.1).step, backend="eager")
        for _ in range(2):
            model(machine.batch()).sum().backward()
            step()
        gradient = torch.compile(torch.func.grad(lambda x: x.sin().sum()), backend="aot_eager")
        return model.state_dict(), gradient(machine.batch()), counters["stats"]["unique_graphs"]

    machine.like_stock(job)


def test_empty_cache_in_the_middle_of_a_step(gpu):
    def job():
        model = gpu.mlp()
        model[8].register_forward_hook(lambda *_: torch.cuda.empty_cache())
        return gpu.train(model)

    gpu.like_stock(job)


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GELU()) for _ in range(12)]
    return nn.Sequential(*blocks).cuda()


def test_cudnn_benchmark_searches_and_its_convolutions_are_never_repeated(gpu):
    """Two processes may pick different algorithms, so a step is compared with one that fits."""

    def job():
        torch.backends.cudnn.benchmark = True
        model, x = convolutions(), torch.randn(16, 32, 64, 64, device="cuda")
        steps = []
        for _ in range(6):
            model.zero_grad()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
                model(x).square().mean().backward()
            calls = sum(event.name == "aten::convolution" for event in seen.events())
            steps.append((calls, [p.grad.clone() for p in model.parameters()]))
        assert torch.backends.cudnn.benchmark
        return steps

    steps, stats = gpu.run(job, config=REBUILDING)
    assert all(step == [12, steps[0][1]] for step in steps)
    assert stats["bytes_moved"] > 0 and stats["bytes_recomputed"] > 0


@pytest.mark.parametrize("share", [1 / 16, 1], ids=["fits", "over the budget"])
def test_reduce_overhead_replays_real_graphs(gpu, share):
    def job():
        torch._inductor.config.compile_threads = 1
        torch._inductor.config.triton.slow_path_cudagraph_asserts = True
        # Stock 2.11 gives wrong gradients if it records this part's backward on a second branch.
        parts = [gpu.mlp(6).requires_grad_(False), GraphBreak(), gpu.mlp(6), gpu.mlp(2)]

        @torch.compile(mode="reduce-overhead")
        def forward(x, takes_detour):
            y = parts[1](parts[0](x))
            # A new branch after a replay makes graph trees bring the pool back to a checkpoint.
            return (parts[3](y) if takes_detour else parts[2](y)).square().mean()

        def loss_of(step):
            torch.compiler.cudagraph_mark_step_begin()
            return forward(gpu.batch(share), step in (4, 5, 6, 8))

        result = gpu.train(nn.ModuleList(parts), 10, loss_of)
        trees = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
        assert trees.debug_checkpointing_counter > 0 and not counters["inductor"]["cudagraph_skips"]
        return result, trees.new_graph_id().id

    # Tuning a kernel takes a buffer as large as the card's cache, in the graphs' pool.
    stats = gpu.like_stock(job, moves=False, budget=gpu.budget if share == 1 else 1024 * MIB)
    assert (stats["bytes_spilled"] > 0) == (share == 1)


def test_tensors_beside_a_graph_tree_go_on_moving(gpu):
    def job():
        torch._inductor.config.compile_threads = 1
        small, large = gpu.mlp(2), gpu.mlp()
        compiled = torch.compile(small, mode="reduce-overhead")

        def loss_of(_):
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(gpu.batch(1 / 16)).mean() + large(gpu.batch()).square().mean()

        # With a cold cache the first steps tune kernels, which takes a large buffer.
        train = partial(gpu.train, nn.ModuleList([small, large]), 3, loss_of)
        results = [train()]
        keys = ("bytes_spilled", "bytes_moved", "bytes_recomputed")
        spilled, *spared = growth(lambda: results.append(train()), *keys)
        assert spilled == 0 and (any(spared) or not _native.open_devices())
        return results

    gpu.like_stock(job)


@pytest.mark.quick
def test_the_profiler_sees_each_operators_memory(machine):
    def job():
        x = machine.batch()
        with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
            kept = x.sin()
            x.cos()
        usage = "device_memory_usage" if x.is_cuda else "cpu_memory_usage"
        events = {event.key: getattr(event, usage) for event in profile.key_averages()}
        return kept, events["aten::sin"], events["aten::cos"], events["[memory]"]

    machine.like_stock(job, moves=False)
    assert machine.run(job)[0][1:] == [machine.activation] * 2 + [-machine.activation]


def test_the_profilers_timeline_survives_tensors_that_move(machine, tmp_path):
    def job():
        model, path = machine.mlp(), tmp_path / "memory.raw.json.gz"
        options = {"profile_memory": True, "record_shapes": True, "with_stack": True}
        with torch.profiler.profile(**options) as profile:
            result = machine.train(model, 2)
        profile.export_memory_timeline(str(path), device=str(machine.batch().device))
        return result, path.stat().st_size > 1000

    machine.like_stock(job)


@pytest.mark.quick
def test_a_lazy_clone_of_a_saved_tensor(machine):
    def job():
        model, clones = machine.mlp(), []
        model[5].register_forward_hook(lambda _, x, y: clones.append(x[0].detach()._lazy_clone()))
        return machine.train(model), [clone.add_(1) for clone in clones]

    machine.like_stock(job)


def test_copies_within_host_memory_are_ordered_and_do_not_block(gpu):
    def job():
        full = torch.empty(gpu.budget - 3 * MIB, dtype=torch.uint8, device="cuda")
        full.data_ptr()
        a, b = (torch.zeros(8 * MIB + 3, dtype=torch.uint8, device="cuda") for _ in "ab")
        assert halomem.stats()["bytes_spilled"] > 16 * MIB
        b.copy_(a)
        a.fill_(1)
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)
        a.fill_(7)
        b[1:].copy_(a[:-1])
        full[: len(a)].copy_(a)
        has_not_waited = not torch.cuda.current_stream().query()
        a.fill_(9)
        on_host = a.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        values = b[0], b[1:].min(), full[: len(a)].min(), on_host.min()
        return has_not_waited, [value.item() for value in values]

    assert gpu.run(job)[0] == [True, [0, 7, 7, 9]]


def test_memory_from_the_driver_serves_as_the_host_tier(gpu, monkeypatch):
    """WSL2 has to pin memory in this way."""
    monkeypatch.setenv("HALOMEM_DRIVER_PINNING", "1")
    gpu.like_stock(lambda: gpu.train(gpu.mlp(), 4))


@pytest.mark.whole_card
def test_libraries_get_memory_after_the_heap_has_filled_the_card(gpu, tmp_path):
    def job():
        free, _ = torch.cuda.mem_get_info()
        x = torch.ones(64 * MIB, device="cuda", requires_grad=True)

        def forward():
            y = x
            for _ in range(free // x.nbytes + 8):
                y = y.sin()
            return y.sum()

        loss, taken = forward(), []
        assert torch.cuda.mem_get_info()[0] < 1024 * MIB
        torch.distributed.init_process_group(
            "nccl", f"file://{tmp_path}/store", rank=0, world_size=1
        )
        torch.distributed.all_reduce(torch.ones(8, device="cuda"))
        product = threading.Thread(target=lambda: taken.append(x[:64].view(8, 8) @ x[:8]))
        product.start()
        product.join()
        for _ in range(6):
            address, size = ctypes.c_uint64(), ctypes.c_size_t(700 * MIB)
            assert ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address), size) == 0
            time.sleep(0.3)
            taken.append(torch.ones(8, device="cuda"))
        loss.backward()
        return len(taken), x.grad.min().item() == x.grad.max().item() > 0

    assert gpu.run(job, budget=None)[0] == [7, True]
