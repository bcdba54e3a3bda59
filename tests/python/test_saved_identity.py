"""A saved input is the same tensor to the script, even once the script has let go of it."""

import gc

import pytest
from jobs import REBUILDING

import torch

KEYS = {"id": id, "hash": hash, "base": lambda it: id(it._base), "cdata": lambda it: it._cdata}
PARTS = pytest.mark.parametrize("part", [lambda it: it, lambda it: it[1:]], ids=["whole", "view"])


def whole(tensor):
    return tensor if tensor._base is None else tensor._base


def scaled(read, x, *saved):
    """Passes `x` on, and multiplies its gradient by `read(ctx)`."""

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *saved):
            ctx.save_for_backward(*saved)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * read(ctx), *[None] * (len(ctx.needs_input_grad) - 1)

    return Scaled.apply(x, *saved)


def like_stock(machine, layer):
    """Compares the gradients of a model that has `layer` in it."""

    def job():
        model = machine.mlp()
        model(layer(model[:2](machine.batch()))).sum().backward()
        return [p.grad for p in model.parameters()]

    machine.like_stock(job)


@pytest.mark.filterwarnings("ignore:.*saved_variables")
def test_the_old_name_of_saved_tensors(machine):
    def layer(x):
        marked = x * 3
        marked.scale = 2

        def read(ctx):
            marked, view = ctx.saved_variables
            return marked.scale * view._base.mean()

        return scaled(read, x, marked, (x * 5)[1:])

    like_stock(machine, layer)


@pytest.mark.quick
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_a_table_that_is_keyed_by_id(machine, key, is_in_a_cycle):
    def layer(x):
        table, garbage = {}, [(x * 3)[1:]]
        y = scaled(lambda ctx: table[key(ctx.saved_tensors[0])], x, garbage[0])
        table[key(garbage[0])] = 2
        if is_in_a_cycle:
            garbage.append(garbage)
        del garbage
        gc.collect()
        return y

    like_stock(machine, layer)


@pytest.mark.quick
def test_no_other_tensor_gets_the_id_of_a_saved_one(machine):
    def layer(x):
        scales = {}
        for _ in range(4):
            y = x * 3
            scale = scales.setdefault(id(y), len(scales) + 1)
            x = y.sin() * scale
            del y
        return x

    like_stock(machine, layer)


def test_the_id_of_a_dead_tensor_keeps_no_other_from_being_dropped(machine):
    def dropped(look_at):
        def job():
            x = machine.batch().requires_grad_()
            for _ in range(40):
                look_at(x * 2)
                x = x.sin()
            x.sum().backward()

        return machine.run(job, config=REBUILDING)[1]["bytes_recomputed"]

    assert dropped(id) == dropped(type) > 0


@pytest.mark.parametrize("detach", [torch.Tensor.detach_, torch.detach_])
def test_a_saved_input_that_is_detached_in_place(machine, detach):
    def layer(x):
        hidden, base = x * 3, x * 5
        y = hidden.sin()
        z = scaled(lambda ctx: 1 + ctx.saved_tensors[0]._base.requires_grad, x, base[1:])
        detach(hidden), detach(base)
        del hidden, base
        with pytest.raises(RuntimeError, match="detached in-place"):
            y.sum().backward()
        return z

    like_stock(machine, layer)


@pytest.mark.quick
@PARTS
def test_a_node_and_a_function_get_one_successor(machine, part):
    def layer(x):
        shared = x * 3
        node = part(shared).sin().grad_fn
        y = scaled(lambda ctx: whole(ctx.saved_tensors[0]).scale, x, part(shared))
        del shared
        whole(node._saved_self).scale = 2
        return y

    like_stock(machine, layer)


def test_a_base_keeps_its_class(machine):
    class Doubling(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        scale = 2

    def layer(x):
        def view():
            return torch.Tensor._make_subclass(Doubling, x.detach() * 3)[1:]

        node = (view() * x[1:]).grad_fn
        y = scaled(lambda ctx: ctx.saved_tensors[0]._base.scale, x, view())
        return y * node._saved_self._base.scale

    like_stock(machine, layer)


def on_node_and_context(x, make, change, read):
    """Saves a tensor in a node and one in a `Function`, and changes and drops both."""
    first, second = make(), make()
    node, y = first.sin().grad_fn, scaled(lambda ctx: read(ctx.saved_tensors[0]), x, second)
    change(first), change(second)
    del first, second
    return y * read(node._saved_self)


@pytest.mark.quick
@PARTS
def test_a_class_that_is_assigned_after_the_save(machine, part):
    class Doubling(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        scale = 2

    def assign(tensor):
        whole(tensor).__class__ = Doubling

    def read(tensor):
        return getattr(whole(tensor), "scale", 1)

    like_stock(machine, lambda x: on_node_and_context(x, lambda: part(x * 3), assign, read))


@pytest.mark.quick
def test_a_tensor_and_a_parameter_swap_their_classes(machine):
    def layer(x):
        tensor, parameter = x.new_full((), 2.0), torch.nn.Parameter(x.new_full((), 3.0))
        torch.utils.swap_tensors(tensor, parameter)
        assert type(tensor) is torch.nn.Parameter and type(parameter) is torch.Tensor
        return x * tensor + parameter

    like_stock(machine, layer)


@pytest.mark.quick
@PARTS
def test_a_successor_has_the_hooks_of_the_input(machine, part):
    def hook(tensor):
        tensor.register_hook(lambda _: None)
        whole(tensor).register_hook(lambda _: None)

    def read(tensor):
        return 1 + sum(len(it._backward_hooks or ()) for it in (tensor, whole(tensor)))

    def layer(x):
        def second_output():
            first, second = torch.unbind_copy(torch.stack([x, x]))
            first.register_hook(lambda _: None)
            return part(second)

        return on_node_and_context(x, second_output, hook, read)

    like_stock(machine, layer)


def write_unseen(tensor, factor):
    with torch.autograd._unsafe_preserve_version_counter(tensor):
        tensor.mul_(factor)


def return_from_a_function(tensor, factor):
    class Adopts(torch.autograd.Function):
        forward = staticmethod(lambda ctx, factor: tensor)
        backward = staticmethod(lambda ctx, gradient: gradient.sum())

    Adopts.apply(factor)


NEW_HISTORY = pytest.mark.parametrize("change", [write_unseen, return_from_a_function])


@pytest.mark.quick
@NEW_HISTORY
def test_a_function_sees_the_new_history_of_a_dropped_input(machine, change):
    def job():
        x = machine.batch().requires_grad_()
        hidden, factor = x * 3, x.new_full((), 2.0).requires_grad_()
        y = scaled(lambda ctx: ctx.saved_tensors[0], x, hidden)
        change(hidden, factor)
        del hidden
        torch.autograd.grad(machine.mlp()(y).sum(), x, create_graph=True)[0].sum().backward()
        return factor.grad

    machine.like_stock(job)


@pytest.mark.quick
@NEW_HISTORY
@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_double_backward_refuses_to_miss_a_new_history(machine, change, is_dropped):
    def job():
        x = machine.batch().requires_grad_()
        hidden = [x * 3]
        loss = machine.mlp()(hidden[0].sin()).sum()
        change(hidden[0], x.new_full((), 2.0).requires_grad_())
        if is_dropped:
            hidden.clear()
        return x, loss, hidden

    def double():
        x, loss, _hidden = job()
        with pytest.raises(RuntimeError, match="another autograd history"):
            torch.autograd.grad(loss, x, create_graph=True)

    def single():
        x, loss, _hidden = job()
        return torch.autograd.grad(loss, x)

    machine.run(double)
    machine.like_stock(single)


@pytest.mark.quick
@NEW_HISTORY
def test_a_saved_view_keeps_its_history_when_its_base_gets_another(machine, change):
    def job():
        x = machine.batch().requires_grad_()
        hidden, factor = x * 3, x.new_full((), 2.0).requires_grad_()
        loss = machine.mlp()(hidden[1:].sin()).sum()
        change(hidden, factor)
        del hidden
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()
        return x.grad, factor.grad is None

    machine.like_stock(job)
