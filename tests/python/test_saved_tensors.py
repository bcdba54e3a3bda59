"""Everything that autograd can save, and every way of asking for it back."""

import sys

import halomem
import pytest
from halomem import _native
from jobs import WIDTH, Reading, digest, in_use
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torch


def keep(x, seen, *tensors):
    """Saves tensors, and reports what comes back."""

    def report(*tensors):
        for tensor in tensors:
            strided = tensor.layout == torch.strided
            seen.append([digest(tensor), strided and (tensor.stride(), tensor.storage_offset())])

    return Reading.apply(x, report, *tensors)


def through_eviction(machine, make):
    """What backward gets for the tensors from `make`, after everything parked was evicted."""
    seen = []
    loss = keep(torch.ones(1, device=machine.device, requires_grad=True), seen, *make())
    filler = {}
    for _ in range(machine.budget // machine.activation + 1):
        # Taking its address keeps it from moving.
        tensor = machine.batch()
        filler[tensor.data_ptr()] = tensor
    del filler, tensor
    loss.backward()
    return seen


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.clone])
def test_a_parameter_or_a_small_constant_is_followed_when_its_data_is_replaced(machine, make):
    def job():
        x = torch.ones(4, device=machine.device, requires_grad=True)
        factor = make(torch.full_like(x, 2))
        loss = (x * factor).sum()
        factor.data = torch.full_like(x, 3)
        loss.backward()
        return x.grad

    machine.like_stock(job, moves=False)


ASKED = {
    "an input": lambda x: (y := x.sin(), y.grad_fn._saved_self),
    "a view": lambda x: (y := x[1:].sin(), y.grad_fn._saved_self),
    "saved twice": lambda x: (y := x * x, y.grad_fn._saved_other),
    "a constant": lambda x: (y := x * torch.rand_like(x), y.grad_fn._saved_other),
    "in a list": lambda x: (y := x[indices_for(x)], y.grad_fn._saved_indices[0]),
    "a result": lambda x: (y := x.tanh(), y.grad_fn._saved_result),
}


def indices_for(x):
    return tuple(torch.randint(size, x.shape, device=x.device) for size in x.shape)


@pytest.mark.quick
@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize("saved", ASKED)
def test_backward_sees_new_data_in_what_a_node_has_saved_as_stock_does(machine, saved, is_kept):
    def job():
        weight, seen = machine.batch().requires_grad_(), []
        for _ in range(2):
            x = weight
            for layer in range(24):
                given = x.cos()
                x, tensor = ASKED[saved](given)
                seen.append(tensor is given)
                if not is_kept:
                    del given
                if layer % 8 == 0:
                    tensor.data = tensor.data.flip(0)
            x.sum().backward()
        return weight.grad, seen

    machine.like_stock(job)


@pytest.mark.quick
def test_a_saved_input_that_has_died_is_one_object_to_all_nodes_that_saved_it(machine):
    def job():
        weight = machine.batch().requires_grad_()
        x = weight * 2
        first, second = x.sin(), x.cos()
        del x
        is_same = first.grad_fn._saved_self is second.grad_fn._saved_self
        first.grad_fn._saved_self.data = machine.batch()
        second.grad_fn.register_prehook(
            lambda _: setattr(second.grad_fn._saved_self, "data", machine.batch())
        )
        (machine.mlp(24)(first) + second).sum().backward()
        return weight.grad, is_same

    machine.like_stock(job)


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_saved_constant_remembers_that_it_was_made_to_require_a_gradient(machine, is_kept):
    def job():
        constant = machine.batch()
        node = (machine.mlp(24)(machine.batch()) * constant).grad_fn
        if not is_kept:
            del constant
        node._saved_other.requires_grad_()
        return node._saved_other.requires_grad

    machine.like_stock(job)


def test_a_graph_that_outlives_disable_still_gives_the_scripts_own_tensors(machine):
    def job():
        model, seen = machine.mlp(24), []
        x = model(machine.batch())
        node = (y := x.sin()).grad_fn
        loss = Tagging.apply(y, seen).sum()
        y.tag = "set after the forward"
        if _native.open_devices():
            halomem.disable()
        node._saved_self.data = machine.batch()
        loss.backward()
        return seen, x, [it.grad for it in model.parameters()]

    machine.like_stock(job)


class Tagging(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen.append(getattr(ctx.saved_tensors[0], "tag", None))
        return gradient, None


@pytest.mark.quick
def test_a_small_weight_in_a_large_checkpoint_gets_the_gradient_of_a_penalty(machine):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient * weight, (gradient * x).sum(0)

    def job():
        model, x = machine.mlp(), machine.batch().requires_grad_()
        weight = torch.nn.Parameter(torch.randn(WIDTH, device=machine.device))
        y = checkpoint(lambda it: Scale.apply(model(it), weight), x, use_reentrant=False)
        (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        gradient.square().sum().backward()
        return weight.grad, model[0][0].weight.grad

    machine.like_stock(job)


@pytest.mark.quick
def test_views_keep_their_strides_and_share_one_move(machine):
    def views():
        base = machine.batch()
        images = base.view(-1, 8, 8, 16).permute(0, 3, 1, 2)
        conjugate = torch.view_as_complex(base.view(-1, 2)).conj()
        return (
            base[3:, 5:],
            base.t(),
            images,
            base[7].expand(4, -1),
            base.view(torch.int16)[1::2],
            conjugate,
        )

    stats = machine.like_stock(lambda: through_eviction(machine, views))
    assert stats["bytes_written_back"] == stats["bytes_fetched"] == machine.activation


class Tagged(torch.Tensor):
    pass


@pytest.mark.quick
def test_unusual_tensors_come_back_as_they_were(machine):
    def unusual():
        yield machine.batch().relu().to_sparse()
        yield machine.batch()[:64].relu().to_sparse_csr()
        yield machine.batch(0)
        yield machine.batch().as_subclass(Tagged)
        yield torch.from_dlpack(machine.batch())
        yield torch.from_numpy(torch.randn(512, WIDTH).numpy())
        if machine.device == "cuda":
            yield torch.randn(512, WIDTH)

    machine.like_stock(lambda: through_eviction(machine, unusual))


def test_nested_and_meta_tensors(machine):
    def job():
        parts = [machine.batch(0.5), machine.batch(0.25)]
        nested = torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=True)
        nested.sin().values().sum().backward()
        meta = torch.ones(4096, 4096, device="meta", requires_grad=True)
        meta.sin().sin().sum().backward()
        return nested.grad.values(), tuple(meta.grad.shape)

    machine.like_stock(job, moves=False)


@pytest.mark.parametrize("saved", ["output", "view", "dropped", "small", "parameter"])
@pytest.mark.quick
def test_a_change_in_place_raises(machine, saved):
    def job():
        x = machine.batch(0.01 if saved == "small" else 1).requires_grad_()
        y = x.exp()
        loss = (y * x).sum()
        with torch.no_grad():
            {"view": y[1:], "parameter": x}.get(saved, y).add_(1)
        if saved == "dropped":
            del y
        with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
            loss.backward()
        return "is at version 1; expected version 0" in str(caught.value)

    assert machine.run(job)[0] is machine.stock(job) is True


@pytest.mark.quick
@pytest.mark.parametrize("node", ["SinBackward0", "ReadingBackward"])
def test_the_error_for_a_change_in_place_names_the_node_that_needs_the_tensor(machine, node):
    def job():
        x = machine.batch().requires_grad_() * 2
        loss = (x.sin() if node == "SinBackward0" else keep(x, [], x)).sum()
        x.add_(1)
        with pytest.raises(RuntimeError) as caught:
            loss.backward()
        return type(caught.value), str(caught.value)

    kind, message = machine.run(job)[0]
    assert kind is RuntimeError and message.startswith("one of the variables needed")
    assert f"[{machine.rows}, {WIDTH}]], which {node} needs, is at version 1" in message


def test_a_write_that_autograd_cannot_see_is_kept(machine):
    def job():
        seen, tensor = [], machine.batch()
        loss = keep(torch.ones(1, device=machine.device, requires_grad=True), seen, tensor)
        tensor.data.mul_(2)
        del tensor
        for _ in range(2):
            through_eviction(machine, tuple)
            loss.grad_fn.saved_tensors[0].data.add_(1)
        loss.backward()
        return seen

    machine.like_stock(job)


@pytest.mark.quick
def test_a_storage_that_is_emptied_and_refilled(machine):
    def job():
        seen, tensor = [], machine.batch()
        loss = keep(torch.ones(1, device=machine.device, requires_grad=True), seen, tensor)
        tensor.untyped_storage().resize_(0)
        machine.train(machine.mlp(), 1)
        tensor.untyped_storage().resize_(machine.activation)
        tensor.data.fill_(3)
        del tensor
        loss.backward()
        return seen

    machine.like_stock(job)


@pytest.mark.parametrize("how", ["unused branch", "dropped graph", "exception"])
def test_what_is_never_unpacked_does_not_pile_up(machine, how):
    def job():
        model, expert, levels = machine.mlp(), machine.mlp(2), []

        def fail(_):
            raise ValueError

        def step():
            hidden = model[:8](machine.batch())
            unused, loss = expert(hidden), model[8:](hidden).sum()
            if how == "unused branch":
                loss.backward()
            elif how == "exception":
                hidden.register_hook(fail)
                with pytest.raises(ValueError):
                    loss.backward()
            return unused.shape

        for _ in range(200):
            step()
            levels.append(in_use())
        return levels

    levels, stats = machine.run(job)
    # Autograd's thread for a GPU lets a failed graph go a moment after backward has raised.
    lags = how == "exception" and machine.device == "cuda"
    settled = min(levels[-20:]) if lags else max(levels[20:])
    assert settled <= max(levels[:20]) and stats["bytes_moved"] > 0
    assert stats["slow"]["reserved"]["high_water"] < 3 * machine.budget


def test_retain_graph_and_autograd_grad(machine):
    def job():
        model = machine.mlp()
        loss = model(machine.batch()).square().mean()
        first = torch.autograd.grad(loss, model[6:].parameters(), retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()
        return first, [p.grad for p in model.parameters()]

    machine.like_stock(job)


def test_a_gradient_penalty_with_create_graph(machine):
    def job():
        model = machine.mlp()

        def loss_of(_):
            x = machine.batch().requires_grad_()
            (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return gradient.square().sum()

        return machine.train(model, 3, loss_of)

    machine.like_stock(job)


@pytest.mark.quick
def test_torch_func_and_parking_after_it(machine):
    def job():
        def cube(x):
            return x.sin().pow(3).sum()

        x = machine.batch(0.1)
        second = torch.func.grad(lambda x: torch.func.grad(cube)(x).sum())(x)
        results = [second, torch.vmap(torch.func.grad(cube))(x), torch.func.jacrev(cube)(x[0])]
        with pytest.raises(ZeroDivisionError):
            torch.func.grad(lambda x: 1 // 0)(x)
        return results, machine.train(machine.mlp())

    machine.like_stock(job)


def test_the_users_own_hooks_take_precedence(machine):
    def job():
        model, calls = machine.mlp(), []

        def loss_of(_):
            hidden = model[:10](machine.batch())
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: calls.append(1) or x, lambda x: x
            ):
                return model[10:](hidden).sum()

        return machine.train(model, 3, loss_of), len(calls)

    machine.like_stock(job)


@pytest.mark.quick
@pytest.mark.parametrize("saved_as", ["input", "result"])
def test_replaced_data_is_followed_for_an_input_and_not_for_a_result(machine, saved_as):
    def job():
        model = machine.mlp()

        def loss_of(_):
            x = model[:2](machine.batch()).exp() if saved_as == "result" else machine.batch()
            y = x + 1 if saved_as == "result" else model[0](x)
            x.data = x.data.sign()
            return model[2:](y).square().mean()

        return machine.train(model, 3, loss_of)

    machine.like_stock(job)


@pytest.mark.quick
@pytest.mark.parametrize("is_function", [False, True])
def test_a_shape_that_is_changed_under_a_reset_version_counter_is_followed(machine, is_function):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x)
            return x * y

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient * ctx.saved_tensors[0]

    def job():
        model = machine.mlp()

        def loss_of(_):
            x, y = machine.batch(), model[0](machine.batch())
            y = Product.apply(x, y) if is_function else x * y
            with torch.autograd._unsafe_preserve_version_counter(x):
                x.as_strided_(x.shape, (1, len(x)))
            return model[1:](y).square().mean()

        return machine.train(model, 3, loss_of)

    machine.like_stock(job)


def test_a_function_finds_the_attributes_of_what_it_saved(machine):
    class Accumulating(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, None, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            x, _, weight = ctx.saved_tensors
            weight.total.addmm_(x.t(), gradient, alpha=x.scale)
            return gradient @ weight.t(), None

    def job():
        model = machine.mlp()
        weight = model[0][0].weight
        weight.total = torch.zeros_like(weight)
        x = model[:2](machine.batch())
        x.scale = 3
        model(Accumulating.apply(x, weight)).sum().backward()
        return weight.total

    machine.like_stock(job)


@pytest.mark.quick
@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.clone])
def test_a_function_finds_the_weight_behind_a_view_that_it_saved(machine, make):
    class Accumulating(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, transposed):
            ctx.save_for_backward(x, transposed)
            return x @ transposed

        @staticmethod
        def backward(ctx, gradient):
            x, transposed = ctx.saved_tensors
            transposed._base.total.addmm_(gradient.t(), x)
            return gradient @ transposed.t(), None

    def job():
        model, weight = machine.mlp(), make(torch.randn(WIDTH, WIDTH, device=machine.device))
        weight.total = torch.zeros_like(weight)
        model(Accumulating.apply(model[:2](machine.batch()), weight.t())).sum().backward()
        return weight.total

    machine.like_stock(job)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="PyTorch does not show what was packed")
def test_hooks_on_one_saved_tensor(machine):
    def job():
        model = machine.mlp()
        y = model(machine.batch()).tanh()
        saved = y.grad_fn._raw_saved_result
        saved.register_hooks(lambda it: it.bfloat16(), lambda it: it.float())
        with pytest.raises(RuntimeError, match="already been set"):
            saved.register_hooks(lambda it: it, lambda it: it)
        y.square().mean().backward()
        return [p.grad for p in model.parameters()]

    machine.like_stock(job)


def sines(x, count=24):
    for _ in range(count):
        x = x.sin()
    return x


@pytest.mark.quick
def test_what_cannot_move_is_saved_as_stock_saves_it(machine):
    def job():
        x = machine.batch().requires_grad_()
        frozen, small = torch.nn.Parameter(machine.batch(), False), x[0] * 2
        product, other = x * frozen, small.sin()
        assert product.grad_fn._saved_other is frozen and other.grad_fn._saved_self is small
        loss = sines(product).sum()
        frozen.requires_grad_()
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()
        return frozen.grad

    machine.like_stock(job)


def test_an_input_that_is_detached_or_thawed_after_it_was_saved(machine):
    def job():
        x, plain = machine.batch().requires_grad_(), machine.batch()
        hidden = x * 2
        first, second = hidden.sin().sum(), (x * plain).sum()
        hidden.detach_()
        with pytest.raises(RuntimeError, match="detached in-place"):
            first.backward()
        plain.requires_grad_()
        with pytest.raises(RuntimeError, match="began to require a gradient"):
            torch.autograd.grad(second, x, create_graph=True, retain_graph=True)
        return torch.autograd.grad(second, x)[0].equal(plain)

    assert machine.run(job)[0]


def test_replaced_data_is_followed_for_a_view_whose_base_has_changed(machine):
    def job():
        weight, base = machine.batch().requires_grad_(), machine.batch().requires_grad_() * 2
        view = base[:]
        base.add_(1)
        loss = sines(view * weight).sum()
        view.data = machine.batch()
        loss.backward()
        return weight.grad

    machine.like_stock(job)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "TorchScript"])
def test_a_trace_through_backward_has_no_saved_tensor_as_a_constant(machine, tracer):
    if tracer == "TorchScript" and not hasattr(torch.jit, "trace"):
        pytest.skip("this release has no TorchScript")

    def gradient(x):
        return torch.autograd.grad(sines(x).sum(), x, create_graph=True)[0]

    def job():
        example, other = (machine.batch().requires_grad_() for _ in range(2))
        if tracer == "make_fx":
            return make_fx(gradient)(example)(other)
        # Its tracer sees only the calling thread.
        with torch.jit.optimized_execution(False), torch.autograd.set_multithreading_enabled(False):
            return torch.jit.trace(gradient, example, check_trace=False)(other)

    machine.like_stock(job)


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["leaf", "activation", "view", "constant"])
@pytest.mark.parametrize("times", [1, 2])
def test_a_higher_derivative_follows_new_data(machine, kind, times):
    def job():
        start = machine.batch().requires_grad_()
        x = {
            "leaf": lambda: start,
            "activation": lambda: start * 2,
            "view": lambda: (start * 2)[1:],
            "constant": machine.batch,
        }[kind]()
        # The twin has the same elements, and keeps its data.
        twin = x.view_as(x) if x.requires_grad else start
        result = (x * twin).sin().sum() + x.sin().sum() + x.sigmoid().sum()
        for _ in range(times):
            result = torch.autograd.grad(result, start, create_graph=True)[0].square().sum()
        x.data = x.data / 2
        return torch.autograd.grad(result, start)

    machine.like_stock(job, moves=False)


def changing_in_backward(change):
    class Changing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, other):
            ctx.save_for_backward(other)
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            change(*ctx.saved_tensors)
            return gradient, None

    return Changing.apply


@pytest.mark.quick
def test_a_higher_derivative_follows_the_data_that_a_backward_has_set(machine):
    def job():
        start = machine.batch().requires_grad_()
        x = start * 2
        result = (
            changing_in_backward(lambda it: setattr(it, "data", it.data / 2))(start, x) + x.sin()
        )
        del x
        (gradient,) = torch.autograd.grad(result.sum(), start, create_graph=True)
        return torch.autograd.grad(gradient.sum(), start)

    machine.like_stock(job, moves=False)


@pytest.mark.quick
def test_an_operator_sees_what_becomes_of_an_input_that_a_backward_has_put_aside(machine):
    def job():
        start, aside = machine.batch().requires_grad_(), []
        x = start * 2
        middle = x.sin()
        middle.register_hook(lambda _: setattr(aside[0], "data", aside[0].data / 2))
        result = changing_in_backward(aside.append)(middle, x)
        del x
        result.sum().backward()

        x = start * 2
        result = changing_in_backward(torch.Tensor.detach_)(x.sin(), x)
        del x
        with pytest.raises(RuntimeError, match="detached in-place"):
            result.sum().backward()
        return start.grad

    machine.like_stock(job, moves=False)


@pytest.mark.quick
def test_backward_reuses_its_references_to_our_hooks_and_so_needs_no_gil_for_them(machine):
    def job():
        model, counts = machine.mlp(), []

        def count(_gradient=None):
            counts.append([sys.getrefcount(it) for it in (_native.pack, _native.unpack)])

        for _ in range(4):
            loss = model(machine.batch()).square().mean()
            loss.register_hook(count)
            loss.backward()
            count()
        return counts

    counts, _ = machine.run(job)
    assert counts[4:] == [counts[4]] * 4
