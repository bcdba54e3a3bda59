"""Large copies from pageable memory, which go through pinned buffers."""

from concurrent.futures import ThreadPoolExecutor

import halomem
import pytest
from jobs import MIB, digest

import torch

SHAPE = (2049, 1531)


def like_stock(gpu, job):
    def after_overflow():
        ballast = [torch.ones(16 * MIB, device="cuda") for _ in range(6)]
        return job(), ballast[0]

    gpu.like_stock(after_overflow, budget=256 * MIB)


def is_staged(action):
    """Whether it makes more copies to the GPU than a tensor of SHAPE needs without buffers."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        action()
    return sum("HtoD" in event.name for event in profile.events()) >= 6


def test_every_kind_of_source_and_target_gives_the_same_bits(gpu):
    def job():
        plain, complex_ = torch.randn(SHAPE), torch.randn(SHAPE, dtype=torch.complex64)
        sources = [plain, plain.t(), plain[7:], plain[:, 1:], plain[:1].expand(SHAPE)]
        sources += [complex_, complex_.conj(), torch._neg_view(plain), plain.pin_memory()]
        sources += [torch.randn(16, 64, 64, 65).to(memory_format=torch.channels_last)]
        results = [digest(source.to("cuda").clone()) for source in sources]
        for make in [
            lambda: torch.zeros(SHAPE, device="cuda"),
            lambda: torch.zeros(SHAPE, device="cuda", dtype=torch.int32),
            lambda: torch.zeros(SHAPE[::-1], device="cuda").t(),
            lambda: torch.zeros(3, *SHAPE, device="cuda")[1],
            lambda: torch.zeros(2, *SHAPE, device="cuda"),
            lambda: torch._neg_view(torch.zeros(SHAPE, device="cuda")),
        ]:
            target = make()
            assert target.copy_(plain) is target and target._version == 1
            results.append(digest((target if target._base is None else target._base).clone()))
        return results

    like_stock(gpu, job)


def test_it_follows_the_work_of_its_stream_and_lands_in_weights_that_have_left(gpu):
    def load(index):
        weight, source = weights[index], torch.full(SHAPE, float(index))
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            before = weight.sum()
            weight.copy_(source)
            source.zero_()
            return digest(before)

    def job():
        weights.extend(torch.ones(SHAPE, device="cuda") for _ in range(40))
        torch.cuda.synchronize()
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(load, range(40))), weights

    weights = []
    like_stock(gpu, job)


def test_a_small_job_is_staged_only_once_it_is_short_of_memory(gpu):
    def job():
        source = torch.ones(SHAPE)
        assert not is_staged(source.cuda) and halomem.stats()["slow"]["reserved"]["current"] == 0
        ballast = [torch.ones(16 * MIB, device="cuda") for _ in range(6)]
        assert is_staged(source.cuda)
        target = source.cuda()
        assert is_staged(lambda: target.copy_(source))
        return ballast[0]

    gpu.run(job, budget=256 * MIB)


def test_the_debug_mode_hears_of_the_wait(gpu):
    def job():
        torch.cuda.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            torch.ones(SHAPE).cuda()
        torch.cuda.set_sync_debug_mode("default")
        return True

    like_stock(gpu, job)
