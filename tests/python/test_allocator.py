"""PyTorch's interface to its CUDA allocator: statistics, snapshots, limits and private pools.

No kernel has to run for these, so they run on a GPU and on the simulated ones.
"""

import ctypes
import gc
import pickle

import fake_cuda
import halomem
import pytest
from jobs import COPIES_ONLY, MIB, in_thread, in_use
from torch.cuda import _memory_viz

import torch

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


class Keep(torch.autograd.Function):
    """Saves its input, and runs no kernel."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.empty_like(x)


def saved_chain(links, size):
    """Tensors that only autograd can reach, and so may move."""
    x = torch.empty(size // 4, device="cuda", requires_grad=True)
    for _ in range(links):
        x = Keep.apply(x)
    return x


def blocks_of(segments):
    return [it for s in segments for it in s["blocks"] if it["state"] == "active_allocated"]


def check_statistics():
    """They have to agree with the snapshot."""
    stats, segments = torch.cuda.memory_stats(), torch.cuda.memory_snapshot()
    live = blocks_of(segments)
    assert stats["allocation.all.current"] == stats["active.all.current"] == len(live)
    assert stats["allocated_bytes.all.current"] == sum(it["size"] for it in live)
    assert stats["requested_bytes.all.current"] == sum(it["requested_size"] for it in live)
    assert stats["reserved_bytes.all.current"] == sum(it["total_size"] for it in segments)
    assert all(it["total_size"] == sum(b["size"] for b in it["blocks"]) for it in segments)


def test_statistics_and_empty_cache(card):
    def job():
        apis = [torch.cuda, torch.accelerator] if RELEASE >= (2, 9) else [torch.cuda]
        assert torch.cuda.memory_allocated() == 0
        tensor, small = block(40 * MIB), block(10)
        assert torch.cuda.get_allocator_backend() == "halomem"
        check_statistics()
        del small
        for api in apis:
            assert (api.memory_allocated(), api.max_memory_allocated()) == (
                40 * MIB,
                40 * MIB + 512,
            )
            assert api.memory_stats()["requested_bytes.all.peak"] == 40 * MIB + 10
            assert api.memory_stats()["allocation.all.freed"] == 1
        del tensor
        assert torch.cuda.memory_allocated() == 0 and torch.cuda.memory_reserved() >= 40 * MIB
        apis[-1].reset_peak_memory_stats()
        apis[-1].reset_accumulated_memory_stats()
        apis[-1].empty_cache()
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_reserved() == 0
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0
        return torch.cuda.memory_summary()

    assert "Allocated memory" in card.run(job)[0]


@pytest.mark.parametrize("device_map", [None, "cuda"])
def test_a_model_of_three_budgets_loads_with_host_memory_for_its_excess(card, tmp_path, device_map):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=1024, num_hidden_layers=6, **sizes)

    def saved():
        (model := LlamaForCausalLM(config)).save_pretrained(tmp_path)
        return model.state_dict(), sum(it.nbytes for it in model.parameters())

    def job():
        model = LlamaForCausalLM.from_pretrained(tmp_path, device_map=device_map).to("cuda")
        loaded = halomem.stats()
        return {name: it.cpu() for name, it in model.state_dict().items()}, loaded

    weights, size = card.stock(saved)
    (copies, loaded), _ = card.run(job, budget=size // 3)
    assert copies == weights and loaded["bytes_spilled"] == 0
    assert loaded["slow"]["reserved"]["high_water"] <= 1.15 * (size - size // 3)
    assert loaded["bytes_moved"] <= 1.15 * (size - size // 3)


def test_raw_blocks(card):
    def job():
        address = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
        held = torch.cuda.memory_allocated()
        torch.cuda.caching_allocator_delete(address)
        with pytest.raises(RuntimeError, match="invalid device pointer"):
            torch.cuda.caching_allocator_delete(address)
        return held, torch.cuda.memory_allocated(), block(0).data_ptr()

    assert card.run(job)[0] == [MIB, 0, 0]


def test_a_snapshot_has_stacks_and_a_history_that_pytorchs_tools_read(card, tmp_path):
    def job():
        torch.cuda.memory._record_memory_history()
        chain = saved_chain(12, 4 * MIB)
        spaced = [block(2 * MIB) for _ in range(8)][::2]
        wide = block(10 * MIB)
        del chain
        check_statistics()
        torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
        torch.cuda.memory._record_memory_history(None)
        assert not any(torch.cuda.memory._snapshot()["device_traces"])
        return sorted(tensor.data_ptr() for tensor in [*spaced, wide])

    addresses, stats = card.run(job, budget="32MiB")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    live = blocks_of(snapshot["segments"])
    assert stats["bytes_moved"] > 0 and [it["address"] for it in live] == addresses
    assert all("block" in [frame["name"] for frame in it["frames"]] for it in live)

    replayed, events = set(), snapshot["device_traces"][0]
    for event in events:
        if event["action"] == "alloc":
            assert event["addr"] not in replayed and event["frames"]
            replayed.add(event["addr"])
        elif event["action"] == "free_completed":
            replayed.remove(event["addr"])
    assert sorted(replayed) == addresses
    assert [event["time_us"] for event in events] == sorted(event["time_us"] for event in events)
    assert "total_allocated: 18.0MiB" in _memory_viz.segsum(snapshot)
    assert "MemoryViz" in _memory_viz.trace_plot(snapshot) and _memory_viz.trace(snapshot)


def test_the_history_keeps_its_latest_events_and_what_was_said_of_them(card):
    def job():
        torch.cuda.memory._record_memory_history(context="alloc", max_entries=6)
        if RELEASE >= (2, 10):
            torch.cuda.memory._set_memory_metadata("warm-up")
        kept = [block(size) for size in range(1000, 1010)]
        del kept[-1]
        if RELEASE >= (2, 14):
            torch._C._cuda_annotateMemory(kept[0].data_ptr(), "the first")
        return torch.cuda.memory._snapshot()["device_traces"][0]

    events = card.run(job)[0]
    assert len(events) == 6
    if RELEASE >= (2, 14):
        last = events.pop()
        assert (last["action"], last["user_metadata"]) == ("annotate", "the first")
    seen = [(it["action"], it["size"], bool(it.get("frames"))) for it in events[-3:]]
    assert seen == [
        ("alloc", 1009, True),
        ("free_requested", 1009, False),
        ("free_completed", 1009, False),
    ]
    assert RELEASE < (2, 10) or events[-1]["user_metadata"] == "warm-up"


def test_running_out_of_memory_tells_observers_and_the_history(card):
    def job():
        torch.cuda.init()
        torch.cuda.memory._record_memory_history()
        told = []
        torch._C._cuda_attach_out_of_memory_observer(
            lambda *figures: told.append((figures[:2], torch.cuda.memory._snapshot()))
        )
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\."):
            block(64 * MIB)
        [(figures, snapshot)] = told
        event = snapshot["device_traces"][0][-1]
        return figures, event["action"], event["size"], torch.cuda.memory_stats()["num_ooms"]

    result, _ = card.run(job, budget="32MiB", host_budget="8MiB")
    assert result == [[0, 64 * MIB], "oom", 64 * MIB, 1]


def test_the_memory_fraction_lowers_the_budget_and_can_be_lifted(card):
    def job():
        total = torch.cuda.mem_get_info()[1]
        seen = []
        for most in (48 * MIB, 24 * MIB, total):
            torch.cuda.set_per_process_memory_fraction(min((most + 1) / total, 1.0))
            before = torch.cuda.memory_reserved()
            chain = saved_chain(16, 4 * MIB)
            seen.append(
                (before <= most, halomem.stats()["fast"]["budget"], torch.cuda.memory_reserved())
            )
        assert chain.grad_fn.saved_tensors[0].is_cuda
        return seen, torch.cuda.get_per_process_memory_fraction(), halomem.stats()["bytes_spilled"]

    seen, fraction, spilled = card.run(job, budget="64MiB")[0]
    assert seen == [[True, size * MIB, size * MIB] for size in (48, 24, 64)]
    assert (fraction, spilled) == (1.0, 0)


def test_a_pool_keeps_its_memory_apart_and_gives_it_back(card):
    def job():
        pool = torch.cuda.MemPool()
        assert pool.use_count() == 1
        with torch.cuda.use_mem_pool(pool):
            assert pool.use_count() == 2
            first, elsewhere = block(4 * MIB), [in_thread(lambda: block(MIB))]
        address = first.data_ptr()
        assert [it["address"] for it in blocks_of(pool.snapshot())] == [address]
        del first
        outside = block(4 * MIB)
        torch.cuda.empty_cache()
        check_statistics()
        with torch.cuda.use_mem_pool(pool):
            second = block(4 * MIB)
        assert (second.data_ptr(), torch.cuda.memory_allocated()) == (address, 9 * MIB)
        del pool, outside, elsewhere[0]
        assert in_use() == 4 * MIB
        del second
        return in_use()

    assert card.run(job)[0] == 0


def test_a_pool_takes_room_from_tensors_that_can_move_and_its_own_stay(card):
    def job():
        older = saved_chain(7, 4 * MIB)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            pooled = saved_chain(3, 4 * MIB)
        before = [it["address"] for it in blocks_of(pool.snapshot())]
        newer = saved_chain(12, 2 * MIB)
        assert older.is_cuda and pooled.is_cuda and newer.is_cuda
        return before, [it["address"] for it in blocks_of(pool.snapshot())]

    (before, after), stats = card.run(job, budget="32MiB")
    assert before == after and len(before) == 4
    assert stats["bytes_moved"] > 0 and stats["bytes_spilled"] == 0


def test_another_librarys_stream_is_waited_for_and_may_be_destroyed(simulated):
    def job():
        # PyTorch takes only an even handle for an external stream's.
        handles = [fake_cuda.gpus.create_stream(0) for _ in range(2)]
        theirs = torch.cuda.ExternalStream(next(it for it in handles if it % 2 == 0))
        source = block(4 * MIB)
        for is_last in (False, True):
            with torch.cuda.stream(theirs):
                chain, unseen = saved_chain(12, 4 * MIB), block(4 * MIB).copy_(source)
            saved_chain(12, 4 * MIB)
            fake_cuda.gpus.copy(0, theirs.cuda_stream, source.data_ptr(), unseen.data_ptr(), MIB)
            if is_last:
                fake_cuda.gpus.destroy_stream(0, theirs.cuda_stream)
            del chain, unseen
            # These take all that the stream has freed.
            [block(4 * MIB).copy_(source) for _ in range(7)]
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    held, stats = simulated.run(job, budget="32MiB", config=COPIES_ONLY)
    assert held == 4 * MIB and stats["bytes_moved"] > 0 and stats["bytes_spilled"] == 0


def test_a_pools_block_waits_for_the_other_streams_that_used_it(simulated):
    """The simulated host never sees work end unless it waits."""

    def job():
        side, source = torch.cuda.Stream(), block(MIB)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            first = block(MIB)
            with torch.cuda.stream(side):
                first.copy_(source)
            first.record_stream(side)
            address = first.data_ptr()
            del first
            second = block(MIB).copy_(source)
            torch.cuda.synchronize()
            return second.data_ptr() != address, block(MIB).data_ptr() == address, pool.use_count()

    assert simulated.run(job)[0] == [True, True, 2]


def test_a_pool_with_an_allocator_of_its_own(card):
    def job():
        driver, calls = ctypes.CDLL("libcuda.so.1"), []
        u64, number = ctypes.c_uint64, ctypes.c_int

        @ctypes.CFUNCTYPE(u64, u64, number, u64)
        def allocate(size, *_):
            calls.append(size)
            address = u64()
            return (
                size < 30 * MIB
                and not driver.cuMemAlloc_v2(ctypes.byref(address), u64(size))
                and address.value
            )

        @ctypes.CFUNCTYPE(None, u64, u64, number, u64)
        def free(address, size, *_):
            calls.append(-size)
            driver.cuMemFree_v2(u64(address))

        torch.cuda.synchronize()
        own = torch._C._cuda_customAllocator(
            *(ctypes.cast(f, ctypes.c_void_p).value for f in (allocate, free))
        )
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(own)):
            tensors = [block(size) for size in (MIB, MIB, 8, 4 * MIB)]
            with pytest.raises(torch.OutOfMemoryError, match="own allocator"):
                block(31 * MIB)
        assert sorted(it["total_size"] // MIB for it in pool.snapshot()) == [2, 2, 20]
        check_statistics()
        del tensors, pool
        gc.collect()
        return [size // MIB for size in calls], torch.cuda.memory_reserved()

    (calls, reserved), stats = card.run(job)
    assert calls[:4] == [2, 2, 20, 32] and sorted(calls[4:]) == [-20, -2, -2]
    assert reserved == stats["fast"]["used"]["high_water"] == 0


def test_a_pool_can_be_the_last_resort(card):
    def job():
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(use_on_oom=True)):
            address = block(24 * MIB).data_ptr()
        return block(20 * MIB).data_ptr() == address, pool.use_count()

    result, stats = card.run(job, budget="32MiB")
    assert result == [True, 1] and stats["bytes_spilled"] == 0


@pytest.mark.skipif(RELEASE < (2, 10), reason="PyTorch has it from 2.10")
def test_a_pool_that_never_splits(card):
    def job():
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(no_split=True)):
            block(8 * MIB)
            tensors = [block(2 * MIB), block(2 * MIB)]
        return sorted(it["size"] // MIB for it in blocks_of(pool.snapshot())), len(tensors)

    assert card.run(job)[0] == [[2, 8], 2]


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        return graph, work()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_pool_goes_back_to_a_checkpoint(card):
    """As graph trees do it."""

    def job():
        graph, outputs = captured(lambda: [block(size * MIB) for size in (1, 3, 5)])
        pool, addresses = graph.pool(), [tensor.data_ptr() for tensor in outputs]
        state = torch._C._cuda_getCheckpointState(0, pool)
        del outputs[:]
        later, stale = captured(lambda: block(8 * MIB), pool)
        assert stale.data_ptr() in addresses
        revived = torch._C._construct_storage_from_data_pointer(addresses[1], stale.device, 3 * MIB)
        stale_storage = stale.untyped_storage()._cdata
        torch._C._cuda_setCheckpointPoolState(0, state, [stale_storage], [revived._cdata])
        assert torch._C._has_Standard_Deleter(revived._cdata)
        assert torch._C._cuda_checkPoolLiveAllocations(0, pool, {*addresses})
        torch._C._cuda_cudaCachingAllocator_raw_delete(addresses[0])
        del revived, stale
        assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, {*addresses})
        assert torch._C._cuda_checkPoolLiveAllocations(0, pool, {addresses[2]})
        check_statistics()
        torch._C._cuda_cudaCachingAllocator_raw_delete(addresses[2])
        del graph, later
        gc.collect()
        return in_use()

    assert card.run(job)[0] < MIB


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_that_does_not_fit_spills_and_tensors_move_again_after_it(card):
    def job():
        graph, outputs = captured(lambda: [block(8 * MIB), block(40 * MIB)])
        spilled = halomem.stats()["bytes_spilled"]
        chain = saved_chain(16, 2 * MIB)
        check_statistics()
        del graph, outputs, chain
        gc.collect()
        return spilled, in_use()

    (spilled, left), stats = card.run(job, budget="32MiB", config=COPIES_ONLY)
    assert spilled == stats["bytes_spilled"] == 40 * MIB and left < MIB
    assert stats["bytes_moved"] > 0


def test_the_job_goes_on_after_a_capture_that_fails(card):
    def job():
        x, stream = block(8 * MIB), torch.cuda.current_stream()
        with pytest.raises(RuntimeError):
            captured(lambda: (block(MIB), torch.cuda.current_stream().synchronize()))
        torch.cuda.set_stream(stream)
        before = in_use()
        del x
        freed = before - in_use()
        return freed, saved_chain(24, 2 * MIB).is_cuda

    result, stats = card.run(job, budget="32MiB", config=COPIES_ONLY)
    assert result == [8 * MIB, True] and stats["bytes_moved"] > 0 == stats["bytes_spilled"]
