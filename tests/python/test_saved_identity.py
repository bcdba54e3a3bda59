"""A saved input is the same tensor to the script, even once the script has let go of it."""

import gc

import pytest
from jobs import REBUILDING

import torch

KEYS = {"id": id, "hash": hash, "base": lambda it: id(it._base), "cdata": lambda it: it._cdata}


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
@pytest.mark.parametrize("part", [lambda it: it, lambda it: it[1:]], ids=["whole", "view"])
def test_a_node_and_a_function_get_one_successor(machine, part):
    def whole(tensor):
        return tensor if tensor._base is None else tensor._base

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
