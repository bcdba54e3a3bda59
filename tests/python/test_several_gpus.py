"""Two GPUs in one process. They are simulated, with the driver's rules on access and contexts."""

import fake_cuda
import halomem
import pytest
from jobs import MIB
from test_allocator import block, saved_chain

import torch

linked = pytest.mark.parametrize("is_linked", ["1", "0"], ids=["linked", "apart"])


def pattern(size):
    return torch.randint(256, (size,), dtype=torch.uint8)


@linked
def test_a_tensor_goes_to_the_other_gpu_and_back(simulated, monkeypatch, is_linked):
    monkeypatch.setenv("FAKE_LINKED", is_linked)

    def job():
        # One is mapped before the other GPU is first used, one after, and one is remapped.
        contents = [pattern(size * MIB) for size in (2, 3, 12)]
        tensors = [contents[0].to("cuda:0")]
        block(8, "cuda:1")
        tensors.append(contents[1].to("cuda:0"))
        spaced = [block(2 * MIB) for _ in range(12)][::2]
        tensors.append(contents[2].to("cuda:0"))
        assert halomem.stats()["remaps"] > 0 and spaced
        there = [tensor.to("cuda:1") for tensor in tensors]
        for tensor, other in zip(tensors, there, strict=True):
            tensor.copy_(pattern(len(tensor))).copy_(other)
        return [t.cpu().equal(c) for t, c in zip(tensors + there, contents * 2, strict=True)]

    assert simulated.run(job, budget="32MiB")[0] == [True] * 6


@linked
@pytest.mark.parametrize("full", [[0], [1], [0, 1]], ids=["source", "target", "both"])
def test_a_copy_between_gpus_of_tensors_in_host_memory(simulated, monkeypatch, is_linked, full):
    monkeypatch.setenv("FAKE_LINKED", is_linked)

    def job():
        filling = [block(8 * MIB, f"cuda:{gpu}") for gpu in full]
        content = pattern(MIB)
        source = content.to("cuda:0")
        return len(filling), source.clone().to("cuda:1").cpu().equal(content)

    assert simulated.run(job, budget="8MiB")[0] == [len(full), True]


@pytest.mark.parametrize("is_default", [True, False], ids=["default", "side"])
def test_a_block_is_not_reused_while_the_other_gpus_stream_reads_it(simulated, is_default):
    def job():
        content, target = pattern(4 * MIB), block(4 * MIB, "cuda:1")
        source = content.to("cuda:0")
        stream = torch.cuda.default_stream(1) if is_default else torch.cuda.Stream(1)
        # As a kernel on GPU 1 would.
        fake_cuda.gpus.copy(1, stream.cuda_stream, source.data_ptr(), target.data_ptr(), 4 * MIB)
        source.record_stream(stream)
        address = source.data_ptr()
        del source
        next_user = pattern(4 * MIB).to("cuda:0")
        torch.cuda.synchronize()
        return next_user.data_ptr() == address, target.cpu().equal(content)

    assert simulated.run(job, budget="4MiB")[0] == [True, True]


def test_each_gpu_has_its_own_budget_and_figures(simulated):
    def job():
        small = block(MIB, "cuda:0")
        with torch.cuda.device(1):
            chain = saved_chain(16, 2 * MIB)
            chain.record_stream(torch.cuda.default_stream(0))
            moved = halomem.stats()["bytes_moved"]
        devices = {segment["device"] for segment in torch.cuda.memory_snapshot()}
        return small.numel(), moved > 0, torch.cuda.memory_allocated(0), sorted(devices)

    result, stats = simulated.run(job, budget="16MiB")
    assert result == [MIB, True, MIB, [0, 1]] and stats["bytes_moved"] == 0


def test_scatter_and_gather_as_data_parallel_does_them(simulated):
    def job():
        batch = pattern(4 * MIB).view(4, -1)
        parts = torch.nn.parallel.scatter(batch, [0, 1])
        whole = torch.nn.parallel.gather(parts, 0)
        return whole.cpu().equal(batch), [part.device.index for part in parts]

    assert simulated.run(job)[0] == [True, [0, 1]]
