"""Sharing CUDA tensors between processes, with and without halomem on the other side."""

import multiprocessing
import os

import fake_cuda
import halomem
import pytest
from jobs import COPIES_ONLY, MIB, TIMEOUT, in_child, in_use
from test_allocator import Keep, block, saved_chain
from torch.multiprocessing.reductions import reduce_tensor

import torch


def between(owner, user, *, prepare=lambda: None):
    """Runs the two in processes of their own, and gives each its end of a pipe.

    The user is the owner's parent, which stock PyTorch may trace wherever it may trace any.
    """

    def run(role, end):
        prepare()
        torch.set_num_threads(1)
        return role(end)

    def both():
        context = multiprocessing.get_context("fork")
        near, far = context.Pipe()
        child = context.Process(target=lambda: far.send(run(owner, far)))
        child.start()
        far.close()
        try:
            result = run(user, near)
            assert near.poll(TIMEOUT)
            return near.recv(), result
        finally:
            child.kill()

    return in_child(both)


@pytest.mark.parametrize("tiered", ["both", "owner", "user"])
def test_each_process_sees_the_others_writes(gpu, tiered):
    def owner(pipe):
        if tiered != "user":
            halomem.enable(budget="64MiB")
        spaced = [torch.zeros(MIB, device="cuda") for _ in range(12)][::2]
        # Under halomem the first is remapped, and the others share a page.
        tensors = [torch.full((size,), 3.0, device="cuda") for size in (6 * MIB, 5, 7)]
        pipe.send(tensors)
        pipe.recv()
        for tensor in tensors:
            tensor.add_(1)
        torch.cuda.synchronize()
        pipe.send(None)
        pipe.recv()
        seen = [tensor.unique().tolist() for tensor in [*tensors, spaced[0]]]
        del tensors, tensor, spaced
        torch.cuda.ipc_collect()
        return seen, torch.cuda.memory_allocated()

    def user(pipe):
        if tiered != "owner":
            halomem.enable(budget="64MiB")
        tensors = pipe.recv()
        for tensor in tensors:
            tensor.mul_(2)
        torch.cuda.synchronize()
        pipe.send(None)
        pipe.recv()
        seen = [tensor.unique().tolist() for tensor in tensors]
        del tensors, tensor
        pipe.send(None)
        return seen

    assert between(owner, user) == (([[7.0]] * 3 + [[0.0]], 0), [[7.0]] * 3)


def test_weights_that_had_moved_come_back_to_be_shared_and_then_stay(gpu, tmp_path):
    config = tmp_path / "halomem.toml"
    config.write_text("[[rules]]\nkind = 'parameter'\ntier = 'host'")

    def owner(pipe):
        halomem.enable(budget=gpu.budget, config=config)
        model = gpu.mlp()
        gpu.train(model, 2)
        assert halomem.stats()["slow"]["used"]["current"] > 0
        pipe.send(model[0][0].weight.detach())
        pipe.recv()
        gpu.train(model, 2)
        torch.cuda.synchronize()
        pipe.send(None)
        pipe.recv()
        return model[0][0].weight.tolist()

    def user(pipe):
        halomem.enable(budget=gpu.budget)
        weight = pipe.recv()
        before = weight.tolist()
        pipe.send(None)
        pipe.recv()
        after = weight.tolist()
        pipe.send(None)
        return after, after != before

    weight, seen = between(owner, user)
    assert seen == (weight, True)


def test_a_shared_tensor_stays_though_only_autograd_has_it(card):
    def job():
        chain = saved_chain(1, 4 * MIB)
        shared = Keep.apply(chain)
        address, handle = chain.data_ptr(), reduce_tensor(chain.detach())
        del chain
        crowd = saved_chain(16, 4 * MIB)
        return shared.grad_fn.saved_tensors[0].data_ptr() == address, crowd.is_cuda, len(handle)

    result, stats = card.run(job, budget="32MiB", config=COPIES_ONLY)
    assert result[0] and stats["bytes_moved"] > 0


def test_a_tensor_in_host_memory_is_refused_and_not_lost(card):
    def job():
        content = torch.randint(256, (8 * MIB,), dtype=torch.uint8)
        (full := block(28 * MIB)).data_ptr()
        spilled = content.cuda()
        with pytest.raises(RuntimeError, match="can't be shared: it is in host memory"):
            reduce_tensor(spilled)
        return spilled.cpu().equal(content), in_use() - len(full)

    assert card.run(job, budget="32MiB")[0] == [True, 8 * MIB]


def test_halomem_opens_a_handle_with_no_right_to_trace_its_owner(simulated):
    def job():
        before, content = block(1000), torch.randint(256, (3 * MIB,), dtype=torch.uint8)
        tensor = content.cuda()
        device, handle, *rest = tensor.untyped_storage()._share_cuda_()
        # Stock PyTorch's part of the handle is of no use without the process's number.
        handle = handle.replace(os.getpid().to_bytes(4, "little"), bytes(4), 1)
        storage = torch.UntypedStorage._new_shared_cuda(device, handle, *rest)
        received = before.new_empty(0).set_(storage)
        return received.data_ptr() != tensor.data_ptr(), received.cpu().equal(content)

    assert simulated.run(job)[0] == [True, True]


def test_stock_pytorch_maps_the_pages_that_a_handle_names(simulated):
    def owner(pipe):
        halomem.enable(budget="16MiB")
        tensors = block(5 * MIB), block(MIB // 2 + 512), block(MIB // 2)
        pipe.send(tensors[2].untyped_storage()._share_cuda_())
        pipe.recv()
        return tensors[2].data_ptr()

    def user(pipe):
        torch.cuda.init()
        try:
            storage = torch.UntypedStorage._new_shared_cuda(*pipe.recv())
        finally:
            pipe.send(None)
        return storage.data_ptr(), fake_cuda.mapped

    address, (seen_at, mapped) = between(owner, user, prepare=fake_cuda.start)
    # A simulated page is named by its address in the owner.
    assert {start - page for start, _, page in mapped} == {seen_at - address}
    assert mapped[0][0] < seen_at and seen_at + MIB // 2 <= mapped[-1][0] + mapped[-1][1]
