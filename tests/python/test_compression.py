"""Frozen bfloat16 weights cross the link compressed, and nobody can tell."""

import copy
import io
import pickle
import threading
from pathlib import Path

import extension
import halomem
import pytest
import safetensors.torch
from halomem import _native
from jobs import Heavy, digest, growth, in_thread, twice

import torch

COMPRESSING = Path(__file__).with_name("compressing.toml")


class Frozen:
    """A model of frozen weights, four times the budget, whose norms are trained."""

    def __init__(self, heavy, dtype=torch.bfloat16):
        _native.conceal_on_the_cpu()
        self.heavy, self.dtype, self.model = heavy, dtype, heavy.model(48).to(dtype)
        self.weights = [block[0].requires_grad_(False).weight for block in self.model]
        trained = [it for it in self.model.parameters() if it.requires_grad]
        self.optimizer = torch.optim.AdamW(trained)

    def batch(self):
        return self.heavy.batch(8).to(self.dtype)

    def train(self, steps):
        for _ in range(steps):
            (loss := (self.model(self.batch()) * self.batch()).mean()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return digest(loss)

    def compresses(self):
        """Whether a weight comes in compressed in the next step. True without halomem."""
        return (
            growth(lambda: self.train(1), "bytes_compressed")[0] > 0 or not _native.open_devices()
        )

    def settled(self):
        self.train(4)
        assert self.compresses()
        return self


def like_stock(heavy, job):
    return heavy.like_stock(job, budget=6 * heavy.weight, config=COMPRESSING)


def through_a_file(frozen, **options):
    torch.save(frozen.model.state_dict(), file := io.BytesIO(), **options)
    file.seek(0)
    return torch.load(file, weights_only=False)


def emptied_and_refilled(weight):
    storage = weight.untyped_storage()
    saved = storage.clone()
    storage.resize_(0)
    storage.resize_(saved.nbytes()).copy_(saved)


def each(touch):
    return lambda frozen: [digest(touch(weight)) for weight in frozen.weights]


def distinct_addresses(frozen):
    return len({weight.data_ptr() for weight in frozen.weights})


TOUCHES = {
    "nothing": lambda _: None,
    "write": each(lambda it: it[:3].mul_(2)),
    "all at once": lambda frozen: torch.stack(frozen.weights).sum(0),
    "list": each(lambda it: it[-1].tolist()),
    "text": each(str),
    "dlpack": each(torch.from_dlpack),
    "addresses": distinct_addresses,
    "thread": each(lambda it: in_thread(it.sum)),
    "save": through_a_file,
    "legacy save": lambda it: through_a_file(it, _use_new_zipfile_serialization=False),
    "pickle": each(lambda it: pickle.loads(pickle.dumps(it))),
    "safetensors": lambda frozen: safetensors.torch.save(frozen.model.state_dict()),
    "deepcopy": each(copy.deepcopy),
    "resize": each(emptied_and_refilled),
    "cast": lambda frozen: frozen.model.float().bfloat16().state_dict(),
    "extension": each(
        lambda it: extension.registered().composite(it.view(torch.float32)).view(torch.int32)
    ),
    "disable": lambda _: halomem.disable() if _native.open_devices() else None,
}


@pytest.mark.quick
@pytest.mark.parametrize("how", TOUCHES)
def test_whoever_touches_a_weight_sees_its_bits(heavy, how):
    def job():
        frozen = Frozen(heavy).settled()
        return digest(TOUCHES[how](frozen)), frozen.train(3), frozen.model.state_dict()

    extension.library("registered")
    like_stock(heavy, job)


def test_zeros_outliers_and_noise_come_back(heavy):
    def job():
        frozen = Frozen(heavy)
        for weight in frozen.weights[::2]:
            weight[:40] = 0
            weight[50, ::99], weight[60, ::77] = 3.0, 1e-39
            weight[-3:] *= torch.rand_like(weight[-3:]) ** 20
        return frozen.settled().train(2), frozen.model.state_dict()

    like_stock(heavy, job)


def test_float32_is_left_as_it_is(heavy):
    assert like_stock(heavy, lambda: Frozen(heavy, torch.float32).train(6))["bytes_compressed"] == 0


def test_nothing_is_compressed_beside_an_extension(heavy):
    def job():
        extension.registered()
        return Frozen(heavy).train(6)

    extension.library("registered")
    assert like_stock(heavy, job)["bytes_compressed"] == 0


def test_another_thread_saves_while_the_job_goes_on(heavy):
    class SlowFile(io.BytesIO):
        def write(self, data):
            if self.tell() > heavy.weight:
                has_begun.set()
                assert may_go_on.wait(200)
            return super().write(data)

    def job():
        frozen, file = Frozen(heavy).settled(), SlowFile()
        options = {"_use_new_zipfile_serialization": False}
        arguments = frozen.weights[10:16], file
        saver = threading.Thread(target=torch.save, args=arguments, kwargs=options)
        saver.start()
        assert has_begun.wait(200)
        frozen.train(12)
        may_go_on.set()
        saver.join()
        file.seek(0)
        return torch.load(file, weights_only=False), frozen.settled().train(1)

    has_begun, may_go_on = threading.Event(), threading.Event()
    like_stock(heavy, job)


def test_saving_other_tensors_leaves_the_weights_compressed(heavy):
    def job():
        frozen = Frozen(heavy).settled()
        torch.save(copy.deepcopy(frozen.optimizer.state_dict()), io.BytesIO())
        assert frozen.compresses()
        return frozen.train(1)

    like_stock(heavy, job)


def test_a_compiled_model_gets_its_weights(heavy):
    def job():
        frozen = Frozen(heavy).settled()
        frozen.model = heavy.compiled(frozen.model)
        return frozen.settled().train(1)

    like_stock(heavy, job)


def test_a_kernel_that_pytorch_launches_without_an_operator_gets_its_weights(gpu):
    def job():
        return [digest(twice(weight)) for weight in Frozen(heavy).settled().weights]

    heavy = Heavy(gpu)
    like_stock(heavy, job)


def test_other_streams_and_a_graph_get_their_weights(gpu):
    def job():
        frozen, side, graph = Frozen(heavy).settled(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            sums = [weight.sum() for weight in frozen.weights]
        torch.cuda.current_stream().wait_stream(side)
        loss = frozen.train(2)
        with torch.cuda.graph(graph):
            captured = [weight[:64] * 2 for weight in frozen.weights[::5]]
        graph.replay()
        return sums, loss, captured

    heavy = Heavy(gpu)
    like_stock(heavy, job)
