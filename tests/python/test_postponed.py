"""The last pieces of a fused update wait for the next forward, and nobody can tell."""

import copy
import gc
import io
import pickle

import extension
import halomem
import pytest
import safetensors.torch
from halomem import _native
from jobs import Heavy, digest, in_thread, in_use, twice

import torch


@pytest.fixture
def like_stock(heavy):
    """It asserts that pieces were postponed, which a CPU does only when it is told to."""

    def compare(job, **settings):
        def postponing():
            if heavy.device == "cpu":
                _native.set_postponing(True)
            result = job()
            assert not _native.open_devices() or _native.pieces_postponed() > 0
            return result

        return heavy.like_stock(postponing, **settings)

    return compare


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), fused=True, **options)


def late(model):
    return model[-2][0].weight


OPTIMIZERS = {
    "adamw": adamw,
    "amsgrad": lambda it: torch.optim.Adam(it.parameters(), amsgrad=True, fused=True),
    "sgd": lambda it: torch.optim.SGD(it.parameters(), 0.1, momentum=0.9, fused=True),
    "reversed": lambda it: torch.optim.AdamW([*it.parameters()][::-1], fused=True),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fused_optimizer_gives_stocks_weights_and_state(heavy, like_stock, name):
    def job():
        model = heavy.model()
        return heavy.train(model, OPTIMIZERS[name](model), 5)

    assert like_stock(job)["bytes_spilled"] == 0


def test_a_piece_waits_until_its_layer_runs(heavy, like_stock):
    def job():
        model, gradients = heavy.model(), []
        heavy.train(model, optimizer := adamw(model))
        for block in model[0], model[-1]:
            block.register_forward_hook(lambda *_: gradients.append(in_use() if ours else 0))
        ours = bool(_native.open_devices())
        with torch.no_grad():
            output = model(heavy.batch(1))
        # The gradients that waited have been freed in between.
        assert not ours or gradients[0] - gradients[1] >= 8 * heavy.weight
        return output, optimizer.state_dict()["state"]

    like_stock(job)


def test_little_more_than_the_excess_is_pinned(heavy, like_stock):
    def job():
        model = heavy.model(64)
        return heavy.train(model, adamw(model), 7)

    stats = like_stock(job, budget=(budget := 180 * heavy.weight))
    assert stats["slow"]["used"]["high_water"] <= 1.3 * (stats["bytes_needed"] - budget)


def through_a_file(model, optimizer, **options):
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO(), **options)
    file.seek(0)
    weights, state = torch.load(file)
    return weights, state["state"]


def with_other_data(model, _):
    old = late(model).data
    late(model).data = torch.full_like(old, 0.01)
    return old


def emptied_and_refilled(model, _):
    storage = late(model).untyped_storage()
    saved = storage.clone()
    storage.resize_(0)
    storage.resize_(saved.nbytes()).copy_(saved)


TOUCHES = {
    "operator": lambda model, _: late(model) * 2,
    "state": lambda model, optimizer: optimizer.state[late(model)]["exp_avg"] * 2,
    "write": lambda model, _: late(model).data[:3].zero_(),
    "gradient": lambda model, _: late(model).grad.mul_(3),
    "zeroing": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "second step": lambda _, optimizer: optimizer.step(),
    "list": lambda model, _: late(model)[0].tolist(),
    "text": lambda model, _: str(late(model)),
    "dlpack": lambda model, _: torch.from_dlpack(late(model).detach()),
    "thread": lambda model, _: in_thread(lambda: late(model).sum()),
    "save": through_a_file,
    "legacy save": lambda *both: through_a_file(*both, _use_new_zipfile_serialization=False),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(late(model))),
    "safetensors": lambda model, _: safetensors.torch.save(model.state_dict()),
    "deepcopy": lambda model, _: copy.deepcopy(model).state_dict(),
    "data": with_other_data,
    "resize": emptied_and_refilled,
    "cast": lambda model, _: model.double().float().state_dict(),
}


@pytest.mark.parametrize("how", TOUCHES)
def test_whoever_touches_a_tensor_sees_it_updated(heavy, like_stock, how):
    def job():
        model, seen = heavy.model(), []
        optimizer = adamw(model)
        for step in range(4):
            heavy.loss(model).backward()
            optimizer.step()
            if step >= 2:
                seen.append(digest(TOUCHES[how](model, optimizer)))
            optimizer.zero_grad()
        return seen, model.state_dict()

    like_stock(job)


def test_a_piece_keeps_the_rate_and_the_step_count_that_it_was_called_with(heavy, like_stock):
    def job():
        model = heavy.model()
        optimizer = adamw(model, lr=(rate := torch.tensor(0.01, device=heavy.device)))

        def between(_):
            rate.mul_(0.5)
            torch._foreach_add_([it["step"] for it in optimizer.state.values()], 3)

        return heavy.train(model, optimizer, 4, between)

    like_stock(job)


@pytest.mark.parametrize("clips", [False, True])
def test_clipping_and_a_scaler_that_skips_a_step(heavy, like_stock, clips):
    def job():
        model = torch.nn.Sequential(*[block[0] for block in heavy.model()])
        for layer in model:
            layer.bias = None
        optimizer, scaler = adamw(model), torch.amp.GradScaler(heavy.device, growth_interval=1)
        seen = []
        for step in range(5):
            scaler.scale(heavy.loss(model)).backward()
            if step == 2:
                model[0].weight.grad[0, 0] = torch.inf
            if clips:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-9)
            scaler.step(optimizer)
            scaler.update()
            seen.append(digest(model[-1].weight.grad) if step == 3 else scaler.get_scale())
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state_dict()["state"], seen

    like_stock(job)


def test_a_weight_whose_address_is_kept_is_updated_at_once(heavy, like_stock):
    def job():
        model, seen = heavy.model(), []
        view = torch.from_dlpack(late(model).detach())
        heavy.train(model, adamw(model), 4, lambda _: seen.append(digest(view)))
        return seen

    like_stock(job)


def test_nothing_is_postponed_that_an_extension_could_read_unseen(heavy):
    def job():
        _native.set_postponing(True)
        model, seen, theirs = heavy.model(), [], extension.registered()
        heavy.train(model, adamw(model), 3, lambda _: seen.append(theirs.composite(late(model))))
        return seen, _native.pieces_postponed()

    extension.library("registered")
    heavy.like_stock(job)


def test_a_compiled_model_sees_its_weights_updated(heavy, like_stock):
    def job():
        model = heavy.compiled(heavy.model())
        return heavy.train(model, adamw(model), 4)

    like_stock(job)


def test_a_kernel_that_pytorch_launches_without_an_operator_sees_a_weight_updated(gpu):
    def job():
        model, seen = heavy.model(), []
        heavy.train(model, adamw(model), 4, lambda _: seen.append(digest(twice(late(model)))))
        assert not _native.open_devices() or _native.pieces_postponed() > 0
        return seen

    heavy = Heavy(gpu)
    heavy.like_stock(job)


@pytest.mark.parametrize("then", ["empty_cache", "operators", "disable"])
def test_what_the_script_has_deleted_is_freed(heavy, like_stock, then):
    if then == "empty_cache" and heavy.device == "cpu":
        pytest.skip("the CPU has no cache to empty")

    def job():
        model = heavy.model()
        heavy.train(model, adamw(model))
        # The first of those that wait.
        kept = model[21:24]
        del model
        gc.collect()
        if _native.open_devices():
            {
                "empty_cache": torch.cuda.empty_cache,
                "operators": lambda: [heavy.batch(1).sum() for _ in range(200)],
                "disable": halomem.disable,
            }[then]()
            assert in_use() < 5 * heavy.weight
        return kept.state_dict()

    like_stock(job)


@pytest.mark.parametrize("user", ["forward", "average"])
def test_a_piece_is_ordered_with_every_stream(gpu, user):
    heavy = Heavy(gpu)

    def job():
        model, side, seen = heavy.model(), torch.cuda.Stream(), []

        def between(_):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side), torch.no_grad():
                torch.cuda._sleep(50_000_000)
                seen.append(late(model).sum())
            seen.append(model(heavy.batch()).detach() if user == "forward" else late(model) * 1)
            torch.cuda.current_stream().wait_stream(side)

        weights, _ = heavy.train(model, adamw(model), 5, between)
        assert not _native.open_devices() or _native.pieces_postponed() > 0
        return weights, seen

    heavy.like_stock(job)
