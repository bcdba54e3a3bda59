"""A saved view is still a view of its base once the script has let go of both."""

import gc

import pytest
from jobs import WIDTH, Reading, digest, in_use

import torch


def without_gradient(x):
    with torch.no_grad():
        return x[3:]


def complex_(x):
    return torch.complex(x[:, ::2], x[:, 1::2])


VIEWS = {
    "slice": lambda x: x[1:, 2:9],
    "the same shape": lambda x: x.view_as(x),
    "chain": lambda x: x.t()[2:].unsqueeze(0),
    "one of several": lambda x: x.chunk(3, 1)[1],
    "of a constant": lambda x: x.detach().clone()[5],
    "of a second result": lambda x: x.unsafe_split(8, 1)[1].t(),
    "of a transposed base": lambda x: (x.t() * 2)[1],
    "of a leaf": lambda x: x.detach().requires_grad_()[2:],
    "without gradient": without_gradient,
    "complex": lambda x: torch.view_as_complex(x.view(-1, WIDTH // 2, 2)),
    "real": lambda x: torch.view_as_real(complex_(x)),
    "conjugate": lambda x: complex_(x).conj(),
    "negated": lambda x: complex_(x).conj().imag,
}


def described(view):
    return [
        [
            digest(it.detach().resolve_conj().resolve_neg()),
            (it.shape, it.stride(), it.storage_offset(), it.is_conj(), it.is_neg()),
            (it._is_view(), it.requires_grad, type(it.grad_fn).__name__, it.output_nr, it._version),
        ]
        for it in (view, view._base)
    ]


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_a_function_finds_the_base(machine, make):
    def job():
        model, seen = machine.mlp(), []
        x = model[:2](machine.batch())
        x = Reading.apply(x, lambda view: seen.append(described(view)), make(x * 3))
        model(x).sum().backward()
        return repr(seen)

    machine.like_stock(job)


@pytest.mark.parametrize("make", VIEWS.values(), ids=VIEWS)
def test_a_node_shows_the_base(machine, make):
    def job():
        model = machine.mlp()
        x = model[:2](machine.batch())
        node = (make(x * 3) * x[0, 0]).grad_fn
        loss = model(x).sum()
        seen = described(node._saved_self)
        loss.backward()
        return repr(seen)

    machine.like_stock(job)


@pytest.mark.quick
@pytest.mark.parametrize("step", [1, -1])
def test_views_and_their_base_stay_related(machine, step):
    def job():
        model, seen = machine.mlp(), []

        def read(*tensors):
            base, left, right = tensors[::step]
            seen.append([left._base is base, right._base is base])

        x = model[:2](machine.batch())
        base = x * 3
        x = Reading.apply(x, read, *(base, *base.chunk(2, 1))[::step])
        node = torch.mul(*(x * 5).chunk(2, 1)).grad_fn
        del base
        loss = model(x).sum()
        left, right = node._saved_self, node._saved_other
        seen.append(left._base is right._base is not None)
        loss.backward()
        return seen

    machine.like_stock(job)


def test_a_gradient_flows_through_the_base(machine):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, part):
            ctx.save_for_backward(part)
            return part * 2

        @staticmethod
        def backward(ctx, gradient):
            (part,) = ctx.saved_tensors
            return gradient * (part if part._base is None else part._base).square().mean()

    def job():
        model, batch = machine.mlp(4), machine.batch().requires_grad_()
        loss = model(Scaled.apply(model(batch)[1:])).square().sum()
        (gradient,) = torch.autograd.grad(loss, batch, create_graph=True)
        gradient.square().sum().backward()
        return [p.grad for p in model.parameters()]

    machine.like_stock(job, budget=24 * machine.activation)


def test_a_view_that_a_backward_saves_again_keeps_its_base(machine):
    def job():
        model, scale = machine.mlp(), machine.batch()[1:].clone().requires_grad_()
        x = model[:2](machine.batch())
        product = (x * 3)[1:] * scale
        loss = model(x).sum()
        (gradient,) = torch.autograd.grad(product, scale, scale, create_graph=True)
        seen = described(gradient.grad_fn._saved_other)
        loss.backward()
        return repr(seen)

    machine.like_stock(job)


@pytest.mark.parametrize(
    "use",
    [lambda it: it.sin(), lambda it: it.relu_(), lambda it: it.mul_(it.exp()), torch.Tensor.sin_],
)
def test_a_graph_with_saved_views_is_freed_without_a_backward(machine, use):
    def job():
        x = machine.batch().requires_grad_()
        before = in_use()
        for make in VIEWS["slice"], VIEWS["chain"]:
            Reading.apply(use(make(x * 3)), print, make(x * 5))
        gc.collect()
        return in_use() - before

    assert machine.run(job)[0] == digest(0)
