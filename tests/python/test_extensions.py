"""An address that a C++ extension takes stays valid, however and whenever it was taken."""

import extension
import pytest
from halomem import _native
from jobs import in_thread

import torch


def can_move(*tensors):
    """As a list, or None without halomem."""
    return [*map(_native.can_move, tensors)] if _native.open_devices() else None


def trained(heavy):
    """A model whose first weights have been evicted, and a function that evicts them again."""
    model = heavy.model()

    def train():
        heavy.train(model, torch.optim.SGD(model.parameters(), 0.1), 2)
        return model.state_dict()

    train()
    return [block[0].weight for block in model], train


@pytest.mark.quick
@pytest.mark.parametrize("how", ["mutable", "constant", "typed", "storage", "iterator", "result"])
def test_an_operator_keeps_an_address(heavy, how):
    def job():
        theirs, (weights, train) = extension.registered("keeping"), trained(heavy)
        result = theirs.keep(weights[0].detach(), how)
        theirs_now = result if how == "result" else weights[0]
        state = train()
        assert can_move(theirs_now, weights[1]) in (None, [False, True])
        assert theirs.kept() == theirs_now.data_ptr()
        return state, theirs_now

    extension.library("keeping")
    heavy.like_stock(job)


def test_what_an_operator_only_hands_to_pytorch_still_moves(heavy):
    def job():
        theirs, (weights, train) = extension.registered("keeping"), trained(heavy)
        result = theirs.keep(weights[0].detach(), "nothing")
        assert can_move(result, weights[0]) in (None, [True, True])
        return train(), result

    extension.library("keeping")
    heavy.like_stock(job)


def test_a_backward_in_cpp_keeps_an_address(heavy):
    def job():
        theirs, (weights, train) = extension.registered("keeping"), trained(heavy)
        theirs.keep_in_backward(weights[0]).backward()
        state = train()
        assert can_move(*weights[:2]) in (None, [False, True])
        assert theirs.kept() == weights[0].data_ptr()
        return state

    extension.library("keeping")
    heavy.like_stock(job)


@pytest.mark.parametrize("kind", ["pybind", "by_hand", "plain", "storages"])
@pytest.mark.parametrize("where", ["script", "thread", "operator"])
def test_a_function_keeps_a_constant_address(heavy, kind, where):
    def job():
        theirs, (weights, train) = kind == "plain" or extension.module(kind), trained(heavy)
        take = {
            "pybind": lambda it: theirs.constant_address_of(it),
            "by_hand": lambda it: theirs.with_constant_address(it, int),
            "storages": lambda it: theirs.address_of(it.untyped_storage()),
            "plain": lambda it: extension.address_of(it, "address_by_a_jump"),
        }[kind]
        schema = "(Tensor x) -> int"
        kept = {
            "script": take,
            "thread": lambda it: in_thread(lambda: take(it)),
            "operator": torch.library.custom_op(
                "tests::take", take, mutates_args=(), schema=schema
            ),
        }[where](weights[0].detach())
        state = train()
        assert can_move(*weights[:2]) in (None, [False, True])
        assert kept == weights[0].data_ptr()
        return state

    extension.library() if kind == "plain" else extension.module_library(kind)
    heavy.like_stock(job)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_storage_that_is_older_than_the_extension_keeps_its_address(heavy, is_saved):
    def job():
        weights, train = trained(heavy)
        tensor = weights[0].exp() if is_saved else weights[0].detach()
        result, storage = (tensor + 1).sum(), tensor.untyped_storage()
        node = tensor.grad_fn
        kept = extension.module("storages").address_of(storage)
        del tensor, storage
        state = train()
        assert kept == (node._saved_result if is_saved else weights[0]).data_ptr()
        return state, result

    extension.module_library("storages")
    heavy.like_stock(job)


@pytest.mark.parametrize("name", ["flash_attn_2_cuda.abi3.so", "mine/_C.so", "mine.so"])
def test_a_listed_extension_borrows_addresses_inside_its_operators(heavy, tmp_path, name):
    def job():
        theirs = extension.module("pybind", tmp_path / name)

        @torch.library.custom_op("tests::attention", mutates_args=())
        def attention(x: torch.Tensor) -> None:
            theirs.address_of(x)

        weights, train = trained(heavy)
        attention(weights[0].detach())
        theirs.constant_address_of(weights[1])
        assert can_move(*weights[:2]) in (None, [True, False])
        return train()

    extension.module_library("pybind")
    (tmp_path / "mine").mkdir()
    (config := tmp_path / "mine.toml").write_text('runtime.borrowers = ["mine"]')
    heavy.like_stock(job, config=config)


def test_an_extension_takes_an_address_in_a_parallel_loop(heavy):
    def job():
        weights, train = trained(heavy)
        kept = extension.address_of(weights[0], "address_in_a_loop")
        state = train()
        assert kept == weights[0].data_ptr()
        return state

    extension.library()
    heavy.like_stock(job)


def test_another_thread_moves_all_but_what_an_extension_is_reading(heavy):
    def job():
        theirs, (weights, train) = extension.module("by_hand"), trained(heavy)

        def crowd(before):
            in_thread(train)
            return before == theirs.with_constant_address(weights[0], int)

        assert theirs.with_constant_address(weights[0], crowd)
        assert can_move(*weights[:2]) in (None, [False, True])
        return train()

    extension.module_library("by_hand")
    heavy.like_stock(job)


@pytest.mark.quick
def test_an_extension_reads_an_address_and_then_allocates(heavy):
    def job():
        weights, train = trained(heavy)
        assert all(extension.copy_after_allocating(it, 30).equal(it) for it in weights[::4])
        return train()

    extension.library()
    heavy.like_stock(job)


@pytest.mark.quick
def test_an_extension_takes_an_address_during_a_collective(heavy):
    def job():
        distributed = torch.distributed
        backend = "nccl" if heavy.device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        model, idle = heavy.model(), heavy.batch(heavy.width)
        optimizer = torch.optim.AdamW(model.parameters())
        heavy.train(model, optimizer, 1)
        work = distributed.all_reduce(idle, async_op=True)
        address = extension.address_of(idle)
        work.wait()
        heavy.train(model, optimizer, 2)
        assert not (_native.open_devices() and _native.can_move(idle))
        assert idle.data_ptr() == address
        return idle

    extension.library()
    heavy.like_stock(job)


@pytest.mark.parametrize("kind", ["pybind", "by_hand", "plain"])
def test_an_extension_takes_an_address_during_another_threads_operator(heavy, kind):
    def job():
        theirs, addresses = extension if kind == "plain" else extension.module(kind), []
        model, idle = heavy.model(), heavy.batch(heavy.width)
        optimizer = torch.optim.AdamW(model.parameters())

        @torch.library.custom_op("tests::wait_for_extension", mutates_args=())
        def wait_for_extension(x: torch.Tensor) -> None:
            addresses.append(in_thread(lambda: theirs.address_of(idle)))

        heavy.train(model, optimizer, 1)
        wait_for_extension(idle)
        heavy.train(model, optimizer, 2)
        assert not (_native.open_devices() and _native.can_move(idle))
        assert [idle.data_ptr()] == addresses
        return idle

    extension.library() if kind == "plain" else extension.module_library(kind)
    heavy.like_stock(job)


@pytest.mark.parametrize("how", ["quantized", "replaced"])
def test_a_quantized_tensor_and_a_replaced_kernel(heavy, how):
    def job():
        theirs, (weights, train) = extension.registered("keeping"), trained(heavy)
        tensor = weights[0].detach()
        if how == "quantized":
            tensor = torch.quantize_per_tensor(tensor, 0.01, 0, torch.quint8)
            theirs.keep_address(tensor)
        else:
            tensor.trace()
        state = train()
        assert theirs.kept() == tensor.data_ptr()
        return state

    extension.library("keeping")
    heavy.like_stock(job)
