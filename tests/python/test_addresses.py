"""Addresses that the script takes, and other threads and streams, while weights move."""

import copy
import ctypes
import importlib.util
import io
import multiprocessing
import threading
import time

import halomem
import huggingface_hub
import numpy
import pytest
import safetensors.torch
import torch.distributed.checkpoint as dcp
from halomem import _native
from jobs import REBUILDING, Heavy, Machine, borrowing_operator, digest, growth
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map

import torch
from torch import nn


def weights_of(model):
    return [block[0].weight for block in model]


def can_move(model):
    return not _native.open_devices() or all(map(_native.can_move, weights_of(model)))


def read(address, device):
    if device == "cpu":
        return ctypes.c_float.from_address(address).value
    torch.cuda.synchronize()
    value = ctypes.c_float()
    arguments = ctypes.byref(value), ctypes.c_uint64(address), ctypes.c_size_t(4)
    assert ctypes.CDLL("libcuda.so.1").cuMemcpy(*arguments) == 0
    return value.value


ADDRESSES = {
    "tensor": lambda it: it.data_ptr(),
    "view": lambda it: it.detach()[0].data_ptr(),
    "storage": lambda it: it.untyped_storage().data_ptr(),
    "constant": lambda it: getattr(it, "const_data_ptr", it.data_ptr)(),
}


@pytest.mark.quick
@pytest.mark.parametrize("first_step", [0, 3])
def test_an_address_stays_valid_whenever_it_was_taken(heavy, first_step):
    def job():
        model, addresses, seen = heavy.model(), [], []
        optimizer = torch.optim.AdamW(model.parameters())
        heavy.train(model, optimizer, first_step)
        for take, weight in zip(ADDRESSES.values(), weights_of(model)[::8], strict=True):
            addresses.append(take(weight))

        def look(_):
            seen.append([read(address, heavy.device) for address in addresses])

        return heavy.train(model, optimizer, 4, look), seen

    heavy.like_stock(job)


@pytest.mark.quick
def test_a_write_through_dlpack_reaches_its_weight_and_no_other(heavy):
    def job():
        model = heavy.model()
        frozen = [weight.requires_grad_(False) for weight in weights_of(model)[::8]]
        views = [torch.from_dlpack(weight) for weight in frozen]

        def shrink(_):
            for view in views:
                view *= 0.9

        return heavy.train(model, torch.optim.AdamW(model.parameters()), 4, shrink)

    heavy.like_stock(job)


def test_a_saved_tensor_whose_address_is_kept_stays(machine):
    class ByAddress(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.address = x.data_ptr()
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * read(ctx.address, machine.device)

    def job():
        model = machine.mlp()
        return machine.train(
            model, 4, lambda _: model[2:](ByAddress.apply(model[:2](machine.batch()))).mean()
        )

    machine.like_stock(job)


def test_a_thread_that_reads_frozen_weights_sees_one_value_of_each(heavy):
    def job():
        model, seen, done = heavy.model(), set(), threading.Event()
        frozen = [weight.requires_grad_(False) for weight in weights_of(model)[::4]]

        def watch():
            while not done.is_set():
                seen.update((weight @ weight).trace().item() for weight in frozen)

        thread = threading.Thread(target=watch)
        thread.start()
        result = heavy.train(model, torch.optim.AdamW(model.parameters()), 10)
        done.set()
        thread.join()
        return result, sorted(seen)

    heavy.like_stock(job)


TAKERS = {
    **ADDRESSES,
    "dlpack": lambda it: torch.from_dlpack(it.detach()),
    "capsule": lambda it: torch.from_dlpack(torch.utils.dlpack.to_dlpack(it)),
    "numpy": lambda it: it.detach().numpy(),
}


@pytest.mark.quick
def test_an_address_stays_valid_though_another_thread_had_it_in_an_operator(heavy):
    def job():
        turns = threading.Barrier(2, timeout=60)

        @torch.library.custom_op("test::lingering", mutates_args=())
        def lingering(weights: list[torch.Tensor]) -> torch.Tensor:
            turns.wait(), turns.wait()
            return torch.zeros(())

        model, seen = heavy.model(), []
        takers = [TAKERS[it] for it in TAKERS if it != "numpy" or heavy.device == "cpu"]
        weights = [it.requires_grad_(False) for it in weights_of(model)[: len(takers)]]
        thread = threading.Thread(target=lingering, args=[weights])
        thread.start()
        turns.wait()
        kept = [take(weight) for take, weight in zip(takers, weights, strict=True)]
        turns.wait()
        thread.join()

        def look(_):
            values = [read(it, heavy.device) if isinstance(it, int) else it[0, 0] for it in kept]
            seen.append([float(value) for value in values])

        return heavy.train(model, torch.optim.AdamW(model.parameters()), 4, look), seen

    heavy.like_stock(job)


def test_a_list_of_a_weights_values_fixes_nothing(heavy):
    def job():
        model, seen = heavy.model(), []

        def look(_):
            seen.append([weight[0].tolist() for weight in weights_of(model)])

        heavy.train(model, torch.optim.AdamW(model.parameters()), 3, look)
        assert can_move(model)
        return seen

    heavy.like_stock(job)


def test_a_view_that_a_subclass_takes_to_make_a_list_stays_valid():
    heavy, views = Heavy(Machine("cpu")), []

    class Viewing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.tolist:
                return views.append(args[0].numpy())
            return super().__torch_function__(function, types, args, kwargs)

    def job():
        model = heavy.model()
        for weight in weights_of(model)[::8]:
            weight.detach().as_subclass(Viewing).tolist()
        heavy.train(model, torch.optim.AdamW(model.parameters()))
        return [float(view.sum()) for view in views]

    heavy.like_stock(job)


def test_an_average_of_the_weights_on_a_slow_side_stream(gpu):
    heavy = Heavy(gpu)

    def job():
        model, side = heavy.model(16), torch.cuda.Stream()
        weights = weights_of(model)
        means = [weight.detach().clone() for weight in weights[::2]]
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(6):
            heavy.loss(model).backward()
            torch.cuda.current_stream().wait_stream(side)
            optimizer.step()
            optimizer.zero_grad()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side), torch.no_grad():
                torch.cuda._sleep(100_000_000)
                for mean, weight in zip(means, weights[::2], strict=True):
                    mean.lerp_(weight, 0.5)
        torch.cuda.synchronize()
        return means

    heavy.like_stock(job)


@pytest.mark.gpu
def test_training_on_a_stream_that_is_then_destroyed():
    heavy = Heavy(Machine("cuda"))

    def job():
        model, driver, handle = heavy.model(), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        non_blocking = 1
        assert driver.cuStreamCreate(ctypes.byref(handle), non_blocking) == 0
        theirs = torch.cuda.ExternalStream(handle.value)
        theirs.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(theirs):
            heavy.train(model, optimizer)
        torch.cuda.current_stream().wait_stream(theirs)
        assert driver.cuStreamDestroy_v2(handle) == 0
        return heavy.train(model, optimizer)

    heavy.like_stock(job)


def save_and_load(model, path):
    safetensors.torch.save_model(model, path / "model")
    safetensors.torch.load_model(model, path / "model")


def save_in_background(model, **where):
    dcp.async_save(model.state_dict(), **where).result()


SAVES = {
    "torch.save": lambda model, _: torch.save(model.state_dict(), io.BytesIO()),
    "safetensors": save_and_load,
    "hub": lambda model, path: huggingface_hub.save_torch_model(model, path),
    "async_save": lambda model, path: save_in_background(model, checkpoint_id=path / "folder"),
    "a writer": lambda model, path: save_in_background(
        model, storage_writer=dcp.FileSystemWriter(path / "folder")
    ),
    "deepcopy": lambda model, _: copy.deepcopy(model.state_dict()),
}


@pytest.mark.parametrize("how", SAVES)
def test_saving_fixes_no_weight(heavy, tmp_path, how):
    def job():
        model = heavy.model()
        optimizer = torch.optim.AdamW(model.parameters())
        heavy.train(model, optimizer, 4)
        SAVES[how](model, tmp_path)
        assert can_move(model)
        assert growth(lambda: heavy.train(model, optimizer), "bytes_spilled") == [0]
        return model.state_dict()

    heavy.like_stock(job)


def in_a_state_dict_hook(model, callback, path):
    model.register_state_dict_post_hook(lambda *_: callback())
    safetensors.torch.save_model(model, path / "model")


def in_getstate(_model, callback, _path):
    torch.save(Pickled(callback), io.BytesIO())


class Pickled:
    def __init__(self, callback):
        self.callback = callback

    def __getstate__(self):
        return self.callback()


@pytest.mark.quick
@pytest.mark.parametrize("call", [in_getstate, in_a_state_dict_hook])
def test_an_address_that_the_script_takes_while_it_is_saved_stays_valid(heavy, tmp_path, call):
    def job():
        model, kept, seen = heavy.model(), [], []
        takers = [TAKERS[it] for it in TAKERS if it != "numpy" or heavy.device == "cpu"]
        takers.append(lambda it: it._typed_storage()._data_ptr())
        takers.append(lambda it: it.new_empty(0).set_(it.untyped_storage()[:64]).view(4, 4))
        heavy.train(model, optimizer := torch.optim.AdamW(model.parameters()), 3)
        pairs = list(zip(takers, weights_of(model), strict=False))
        call(model, lambda: kept.extend(take(it.detach()) for take, it in pairs), tmp_path)

        def look(_):
            values = [read(it, heavy.device) if isinstance(it, int) else it[0, 0] for it in kept]
            seen.append([float(value) for value in values])

        return heavy.train(model, optimizer, 4, look), seen

    heavy.like_stock(job)


def test_a_hook_that_has_no_module_is_not_taken_for_a_launcher(heavy, tmp_path):
    def job():
        model = heavy.model()
        heavy.train(model, torch.optim.AdamW(model.parameters()), 2)
        hook = eval("lambda _, state, *rest: state['0.0.weight'].data_ptr() and None", {})
        model.register_state_dict_post_hook(hook)
        safetensors.torch.save_model(model, tmp_path / "model")
        return [_native.can_move(it) for it in weights_of(model)[:2]]

    assert heavy.run(job)[0] == [False, True]


@pytest.mark.parametrize("kind", ["adamw_8bit", "adagrad"])
def test_a_trainer_that_makes_its_optimizer_fixes_no_weight_and_no_state(heavy, tmp_path, kind):
    def job():
        from transformers import Trainer, TrainingArguments

        model = nn.Embedding(heavy.width, heavy.width, device=heavy.device)
        arguments = TrainingArguments(tmp_path, optim=kind, use_cpu=heavy.device == "cpu")
        optimizer = Trainer(model, arguments).create_optimizer()
        state = [it["sum"] for it in optimizer.state.values()]
        return [_native.can_move(it) for it in (model.weight, *state)]

    if kind == "adamw_8bit" and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    assert heavy.run(job)[0] == [True] * (1 + (kind == "adagrad"))


@pytest.mark.quick
def test_a_listed_librarys_operator_that_is_defined_late_only_borrows_its_addresses(heavy):
    def job():
        model, seen = heavy.model(), []
        first = borrowing_operator("x.new_full((), read(x.data_ptr(), x.device.type))", read=read)

        def look(_):
            seen.append([first(weight.detach()) for weight in weights_of(model)])

        result = heavy.train(model, torch.optim.AdamW(model.parameters()), 4, look)
        assert can_move(model)
        return result, seen

    heavy.like_stock(job)


INDIRECT_ADDRESSES = {
    "mapped": lambda it: tree_map(torch.Tensor.data_ptr, it),
    "dlpack": lambda it: torch.from_dlpack(it).data_ptr(),
}


@pytest.mark.parametrize("name", ADDRESSES | INDIRECT_ADDRESSES)
def test_an_address_that_an_operator_of_the_script_keeps_stays_valid(heavy, name):
    def job():
        @torch.library.custom_op("test::table", mutates_args=())
        def table(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            double = 2 * x
            address = (ADDRESSES | INDIRECT_ADDRESSES)[name]
            return torch.tensor([address(x), address(double)]), double

        model, seen = heavy.model(), []
        heavy.train(model, optimizer := torch.optim.AdamW(model.parameters()), 1)
        tables = [table(weight.detach()) for weight in weights_of(model)[::16]]

        def look(_):
            seen.extend(read(it, heavy.device) for places, _ in tables for it in places.tolist())

        return heavy.train(model, optimizer, 4, look), seen

    heavy.like_stock(job)


@pytest.mark.parametrize("view", [torch.from_dlpack, numpy.asarray, numpy.from_dlpack])
def test_a_view_that_an_operator_keeps_of_its_result_stays_valid(view):
    heavy, kept = Heavy(Machine("cpu")), []

    def job():
        @torch.library.custom_op("test::viewed", mutates_args=())
        def viewed(x: torch.Tensor) -> torch.Tensor:
            kept.append(view(result := x + 1))
            return result

        model = heavy.model()
        heavy.train(model, optimizer := torch.optim.AdamW(model.parameters()), 1)
        results = [viewed(weight.detach()) for weight in weights_of(model)[::16]]
        heavy.train(model, optimizer, 4)
        return results, [it[3].tolist() for it in kept]

    heavy.like_stock(job)


@pytest.mark.parametrize("view", [torch.from_dlpack, torch.Tensor.numpy])
def test_a_view_that_an_operator_keeps_stays_valid(view):
    heavy, kept = Heavy(Machine("cpu")), {}

    def job():
        @torch.library.custom_op("test::cached", mutates_args=())
        def cached(x: torch.Tensor, key: int) -> torch.Tensor:
            if key not in kept:
                kept[key] = view(x)
            return torch.tensor(kept[key][3].tolist())

        model, seen = heavy.model(), []
        frozen = [weight.requires_grad_(False) for weight in weights_of(model)[::8]]

        def look(_):
            seen.append([cached(weight, key) for key, weight in enumerate(frozen)])

        return heavy.train(model, torch.optim.AdamW(model.parameters()), 4, look), seen

    heavy.like_stock(job)


def test_a_view_that_even_a_listed_librarys_operator_keeps_stays_valid():
    heavy, kept = Heavy(Machine("cpu")), []

    def job():
        keep = borrowing_operator("kept.append(torch.from_dlpack(x)) or x[0].clone()", kept=kept)
        model = heavy.model()
        heavy.train(model, optimizer := torch.optim.AdamW(model.parameters()), 1)
        for weight in weights_of(model)[::8]:
            keep(weight.detach())
        return heavy.train(model, optimizer, 4), [it[3].tolist() for it in kept]

    heavy.like_stock(job)


def test_a_composite_operator_that_reads_its_argument_itself():
    heavy = Heavy(Machine("cpu"))

    def job():
        model = heavy.model()
        heavy.train(model, torch.optim.SGD(model.parameters(), 0.1), 2)
        packed = nn.utils.rnn.pack_sequence([torch.randn(9000, 2), torch.randn(8500, 2)])
        with torch.no_grad():
            return nn.RNN(2, 128)(packed)[1]

    heavy.like_stock(job)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_the_parts_of_sparse_tensors_move(heavy, layout):
    def job():
        with torch.device(heavy.device):
            width = heavy.width
            rows, columns = torch.arange(width + 1) * width, torch.arange(width).repeat(width)
            places = torch.stack([torch.arange(width).repeat_interleave(width), columns])
        make = {
            "coo": lambda it: torch.sparse_coo_tensor(places, it, is_coalesced=True),
            "csr": lambda it: torch.sparse_csr_tensor(rows, columns, it),
        }
        matrices = [make[layout](heavy.batch(width).flatten()) for _ in range(32)]
        return [[it.mul_(0.5).to_dense()[::64].clone() for it in matrices] for _ in range(3)]

    heavy.like_stock(job)


def test_collectives_that_never_say_that_they_have_ended_keep_nothing_alive():
    heavy = Heavy(Machine("cpu"))

    def job():
        distributed = torch.distributed
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        model, used = heavy.model(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(12):
            heavy.loss(model).backward()
            for it in weights_of(model)[::4]:
                reduced = torch.empty_like(it)
                work = distributed.reduce_scatter_tensor(reduced, it.grad, async_op=step % 2 == 1)
                if work is not None:
                    work.wait()
            used.append(StorageWeakRef(it.grad.untyped_storage()))
            optimizer.step()
            optimizer.zero_grad()
        return [it.expired() for it in used[:-3]]

    assert heavy.run(job)[0] == [True] * 9


def test_a_host_that_runs_ahead_of_its_collectives_waits_for_them_and_spills_nothing(tmp_path):
    heavy, distributed = Heavy(Machine("cpu")), torch.distributed

    def join(rank):
        store = distributed.FileStore(str(tmp_path / "store"), 2)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)

    def late_peer():
        join(1)
        for _ in range(3):
            distributed.barrier()
            time.sleep(0.2)
            for _ in range(32):
                distributed.all_reduce(torch.ones(heavy.width, heavy.width))

    def job():
        join(0)
        model = heavy.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def reduce(*_):
            gradients = [it.grad for it in weights_of(model)]
            expected = digest([it + 1 for it in gradients])
            distributed.barrier()
            for work in [distributed.all_reduce(it, async_op=True) for it in gradients]:
                work.wait()
            assert digest(gradients) == expected

        optimizer.register_step_pre_hook(reduce)
        return heavy.train(model, optimizer)

    peer = multiprocessing.get_context("fork").Process(target=late_peer, daemon=True)
    peer.start()
    stats = heavy.run(job)[1]
    peer.join()
    assert stats["bytes_spilled"] == 0 < stats["bytes_moved"]


def test_quantized_operators_write_their_results_from_parallel_loops():
    heavy = Heavy(Machine("cpu"))

    def job():
        model = heavy.model()
        heavy.train(model, torch.optim.AdamW(model.parameters()))
        return torch.ao.quantization.quantize_dynamic(model[:2], {nn.Linear})(heavy.batch())

    heavy.like_stock(job)


@pytest.mark.quick
def test_operators_that_call_others_from_several_threads():
    def job():
        torch.set_num_threads(2)
        layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, batch_first=True)
        parts = nn.TransformerEncoder(layer, 3), nn.Conv1d(128, 128, 3), nn.LSTM(126, 32)
        model = nn.Sequential(*parts)
        return Machine("cpu").train(model, 4, lambda _: model(torch.randn(4, 128, 128))[0].mean())

    Machine("cpu").like_stock(job, budget="12MiB", config=REBUILDING)


def test_a_step_that_refuses_a_gradient_changes_no_weight(heavy):
    def job():
        model = heavy.model()
        table = nn.Embedding(4, heavy.width, sparse=True, device=heavy.device)
        optimizer = torch.optim.AdamW([*model.parameters(), table.weight])
        heavy.train(model, optimizer)
        before = digest(model.state_dict())
        model(table(torch.arange(4, device=heavy.device))).sum().backward()
        with pytest.raises(RuntimeError, match="sparse"):
            optimizer.step()
        assert digest(model.state_dict()) == before
        return before

    heavy.like_stock(job)


@pytest.mark.parametrize("foreach", [None, True])
def test_a_step_with_no_gradient_or_only_one(heavy, foreach):
    def job():
        model = heavy.model()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
        heavy.train(model, optimizer, 2, lambda _: optimizer.step())
        weights_of(model)[0].sum().backward()
        optimizer.step()
        return model.state_dict()

    heavy.like_stock(job)


def test_parameters_can_be_swapped(heavy):
    def job():
        torch.__future__.set_swap_module_params_on_conversion(True)
        model = heavy.model()

        def halve(step):
            if step == 2:
                model.load_state_dict({k: v / 2 for k, v in model.state_dict().items()})

        return heavy.train(model, torch.optim.AdamW(model.parameters()), 5, halve)

    heavy.like_stock(job)


@pytest.mark.quick
def test_a_job_far_within_its_budget_is_left_alone_until_it_grows(machine):
    def job():
        model, has_hooks = machine.mlp(), []

        def loss_of(step):
            has_hooks.append(torch._C._autograd._top_saved_tensors_default_hooks(True) is not None)
            return model(machine.batch(1 if step >= 6 else 1 / 16)).square().mean()

        result = machine.train(model, 8, loss_of)
        if _native.open_devices():
            assert has_hooks == [True] * 3 + [False] * 4 + [True]
            assert halomem.stats()["bytes_spilled"] == 0
        return result

    machine.like_stock(job, budget=machine.budget + 8 * machine.activation)
