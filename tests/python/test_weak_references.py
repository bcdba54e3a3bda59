"""A weak reference to a saved tensor lives exactly as long as in stock PyTorch."""

import gc
import weakref

import halomem
import pytest
from halomem import _native
from jobs import COPIES_ONLY, REBUILDING, digest, finished, in_thread

import torch


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def let_go(holder, how):
    """Empties a list, so that its tensor dies in one of three ways."""
    if how == "in a cycle":
        cycle = [holder.pop()]
        cycle.append(cycle)
        del cycle
        gc.collect()
    elif how == "behind a view":
        holder[0] = holder[0][1:]
    holder.clear()


@pytest.mark.quick
@pytest.mark.parametrize("how", ["at once", "in a cycle", "behind a view"])
@pytest.mark.parametrize("saver", [torch.sin, Sine.apply], ids=["operator", "function"])
def test_an_input_lives_until_its_backward_and_a_result_does_not(machine, saver, how):
    def job():
        model, seen = machine.mlp(), []
        for is_early in (True, False, False):
            holder = [model(machine.batch())]
            references = [weakref.ref(holder[0])] if is_early else []
            result = [saver(holder[0]).exp()]
            references += [
                weakref.ref(it[0], lambda _: seen.append("died")) for it in (holder, result)
            ]
            loss = model(result[0] + 1).mean()
            let_go(holder, how)
            let_go(result, how)
            seen.append([digest(it()) for it in references])
            loss.backward()
            seen.append([it() is None for it in references])
        return seen, [it.grad for it in model.parameters()]

    machine.like_stock(job)


def test_a_tensor_that_was_spared_once_is_spared_again(machine):
    def job():
        holder, seen = [machine.batch().requires_grad_()], []
        for _ in range(3):
            loss = holder[0].sin().sum()
            reference = weakref.ref(holder.pop())
            holder.append(reference())
            del reference
            loss.backward()
            seen.append(holder[0].grad.clone())
        return seen

    machine.like_stock(job, moves=False)


@pytest.mark.parametrize("saver", [torch.sin, Sine.apply], ids=["operator", "function"])
def test_tensors_with_no_weak_reference_are_dropped_though_garbage_is_collected(machine, saver):
    def job():
        x = start = machine.batch().requires_grad_()
        for _ in range(30):
            y = saver(x)
            gc.collect(0)
            x = y
        x.sum().backward()
        return start.grad

    assert machine.like_stock(job, config=REBUILDING)["bytes_recomputed"] > 0


def through_a_view(saver, x):
    return saver(x[1:]), x


def through_an_attribute(saver, x):
    result, x.mask = saver(x), torch.ones(3)
    return result, x.mask


def through_a_second_graph(saver, x):
    return torch.autograd.grad(saver(x).sum(), x, create_graph=True)[0], x


def after_disabling(saver, x):
    result = saver(x)
    if _native.open_devices():
        halomem.disable()
    return result, x


@pytest.mark.quick
@pytest.mark.parametrize(
    "keep", [through_a_view, through_an_attribute, through_a_second_graph, after_disabling]
)
@pytest.mark.parametrize("saver", [torch.sin, Sine.apply], ids=["operator", "function"])
def test_what_a_graph_keeps_alive_dies_with_it(machine, saver, keep):
    def job():
        graph, kept = keep(saver, machine.batch().requires_grad_() * 2)
        reference = weakref.ref(kept)
        del kept
        assert reference() is not None
        seen = digest(reference())
        del graph
        assert reference() is None
        return seen

    assert machine.run(job)[0] == machine.stock(job)


@pytest.mark.quick
def test_a_script_ends_with_a_weak_reference_into_a_graph(machine, tmp_path):
    source = f"""
        import weakref, torch
        x = torch.randn({machine.rows}, 128, device="{machine.device}")
        reference, loss = weakref.ref(x), torch.nn.Linear(128, 128).to(x)(x).sum()
    """
    ended = finished(machine.command(tmp_path, source, "--budget", machine.budget))
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("saver", [torch.sin, Sine.apply], ids=["operator", "function"])
def test_an_input_is_not_taken_for_a_result_on_another_thread(machine, saver):
    def job():
        # Each is the first node of its thread, so both have the same number.
        holder = [in_thread(lambda: machine.batch().requires_grad_() * 2)]
        result = in_thread(lambda: saver(holder[0]))
        reference = weakref.ref(holder.pop())
        return digest(reference()), result

    machine.like_stock(job, moves=False)


@pytest.mark.quick
def test_a_result_is_not_taken_for_an_input_where_a_forward_makes_nodes(machine):
    class Exponential(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                result = x.exp().detach()
            ctx.save_for_backward(result)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    def job():
        x = machine.batch().requires_grad_()
        result = Exponential.apply(x)
        loss = result.sum()
        result.data = machine.batch()
        reference = weakref.ref(result)
        del result
        is_dead = reference() is None
        loss.backward()
        return is_dead, x.grad

    machine.like_stock(job, moves=False)


@pytest.mark.quick
@pytest.mark.parametrize("has_node", [False, True])
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_backward_gets_the_very_tensor_that_the_script_still_has(machine, has_node, is_argument):
    def job():
        x, found = machine.batch().requires_grad_(), []
        factor = x + 2 if has_node else machine.batch()

        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, _):
                ctx.save_for_backward(factor)
                return x * factor

            @staticmethod
            def backward(ctx, gradient):
                (saved,) = ctx.saved_tensors
                found.append(saved is factor)
                return gradient * saved * getattr(saved, "scale", 1), None

        Product.apply(x, factor if is_argument else None).sum().backward()
        result = Product.apply(x, None)
        factor.scale = 3
        result.sum().backward()
        return found, x.grad

    machine.like_stock(job, moves=False)


@pytest.mark.quick
@pytest.mark.parametrize("how", ["assigned", "assigned later", "retained"])
@pytest.mark.parametrize("death", ["at once", "in a cycle"])
def test_a_backward_finds_the_gradient_of_an_input_that_the_script_let_go(machine, how, death):
    def job():
        x, found = machine.batch().requires_grad_(), []

        class Reading(Sine):
            @staticmethod
            def backward(ctx, gradient):
                found.append(digest(ctx.saved_tensors[0].grad))
                return gradient

        holder = [x * 2]
        if how == "assigned":
            holder[0].grad = machine.batch()
        loss = Reading.apply(holder[0]).sum()
        if how == "assigned later":
            holder[0].grad = machine.batch()
        if how == "retained":
            holder[0].retain_grad()
        let_go(holder, death)
        loss.backward(retain_graph=True)
        loss.backward()
        assert found[1] != digest(None)
        return found

    machine.like_stock(job, moves=False)


@pytest.mark.quick
@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("saver", [torch.sin, Sine.apply], ids=["operator", "function"])
def test_the_gradient_of_an_input_lives_as_long_as_the_graph(machine, saver, is_later):
    def job():
        x = machine.batch().requires_grad_() * 2
        if not is_later:
            x.grad = machine.batch()
        graph = saver(x)
        if is_later:
            x.grad = machine.batch()
        reference = weakref.ref(x.grad)
        del x
        seen = digest(reference())
        del graph
        return seen, reference() is None

    machine.like_stock(job, moves=False)


def add_to_gradient(x):
    x.grad = torch.ones_like(x) if x.grad is None else x.grad + 1


CHANGES = {
    "gradient": add_to_gradient,
    "attribute": lambda x: setattr(x, "uses", getattr(x, "uses", 0) + 1),
    "data": lambda x: setattr(x, "data", x.data / 2),
    "requirement": lambda x: x.requires_grad_(),
    "retention": lambda x: x.requires_grad and x.retain_grad(),
}


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("config", [COPIES_ONLY, REBUILDING], ids=["copied", "rebuilt"])
def test_what_a_backward_does_to_an_input_is_seen_by_the_next(machine, change, config):
    def job():
        seen = []

        class Changing(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *inputs):
                ctx.save_for_backward(*inputs)
                return inputs[0] + 1

            @staticmethod
            def backward(ctx, gradient):
                seen.append(ctx.saved_tensors[0] is ctx.saved_tensors[1])
                for x in ctx.saved_tensors[1:]:
                    seen.append(digest([x, x.grad, x.requires_grad, x.retains_grad, vars(x)]))
                    CHANGES[change](x)
                return gradient, None, None

        def block(x, is_shared):
            x, constant = x.tanh() * 2, machine.batch()
            first = x.sin() + Changing.apply(x, x, constant) if is_shared else 0
            return first + Changing.apply(x, x, constant)

        x = start = machine.batch().requires_grad_()
        for layer in range(10):
            x = block(x, layer % 2)
        for _ in range(2):
            x.sum().backward(retain_graph=True)
        return seen, start.grad

    machine.like_stock(job, config=config)


def test_inputs_that_a_backward_only_reads_leave_again(machine):
    def job():
        x = start = machine.batch().requires_grad_()
        for _ in range(30):
            x = Sine.apply(x)
        for _ in range(3):
            x.sum().backward(retain_graph=True)
        return start.grad

    assert machine.like_stock(job)["bytes_spilled"] == 0
