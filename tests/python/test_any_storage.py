"""Whatever a tensor is for and whoever made it, it moves, and the job settles into a plan."""

import copy
import io
import sys
import threading

import halomem
import pytest
import safetensors.torch
from halomem import _native
from jobs import COPIES_ONLY, REBUILDING, VERIFYING, borrowing_operator, growth, in_child
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only
from transformers import LlamaConfig, LlamaForCausalLM

import torch
from torch import nn


def settles(step, warm_up=5, most_late=1 / 4):
    """Runs `step`, and checks that in the end its tensors arrive ahead of their uses."""
    results = [step() for _ in range(warm_up)]
    keys = "bytes_spilled", "bytes_on_demand", "bytes_moved"
    spilled, late, moved = growth(lambda: results.extend(step() for _ in range(2)), *keys)
    assert spilled == 0 and late <= moved * most_late, (spilled, late, moved)
    assert moved > 0 or not _native.open_devices()
    return results


def step_of(heavy, model, optimizer):
    def step():
        (loss := heavy.loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


class Signs:
    """No `torch.optim` optimizer, so nothing marks its steps."""

    def __init__(self, parameters):
        self.momenta = {parameter: torch.zeros_like(parameter) for parameter in parameters}

    def step(self):
        for parameter, momentum in self.momenta.items():
            parameter.data -= momentum.lerp_(parameter.grad, 0.1).sign() / 1000

    def zero_grad(self):
        for parameter in self.momenta:
            parameter.grad = None


class OnLists(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        squares = [self.state[it].setdefault("square", torch.ones_like(it)) for it in parameters]
        gradients = [it.grad for it in parameters]
        torch._foreach_addcmul_(squares, gradients, gradients, [0.5] * len(squares))
        torch._foreach_addcdiv_(parameters, gradients, torch._foreach_sqrt(squares), -0.01)


def muon(parameters):
    if not hasattr(torch.optim, "Muon"):
        return Signs(parameters)
    return torch.optim.Muon([it for it in parameters if it.dim() == 2], ns_steps=1)


@pytest.mark.parametrize("make", [pytest.param(Signs, marks=pytest.mark.quick), OnLists, muon])
def test_the_state_of_any_optimizer(heavy, make):
    def job():
        model = heavy.model(20)
        return settles(step_of(heavy, model, make(model.parameters()))), model.state_dict()

    heavy.like_stock(job)


def test_a_loop_that_marks_no_steps_and_accumulates_is_planned_as_one_pass_for_each_update(heavy):
    def job():
        model = heavy.model(10)
        optimizer = Signs(model.parameters())

        def step():
            for _ in range(4):
                heavy.loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()

        settles(step)
        assert growth(step, "passes") == [1] or not _native.open_devices()
        return model.state_dict()

    heavy.like_stock(job)


def test_a_loop_of_backwards_alone_is_planned_after_an_optimizer_has_stepped(heavy):
    def job():
        model = heavy.model(16)
        heavy.train(model, torch.optim.AdamW(model.parameters()))
        for _ in range(8):
            heavy.loss(model).backward()
        settles(lambda: heavy.loss(model).backward())
        return [it.grad for it in model.parameters()]

    heavy.like_stock(job)


@pytest.mark.parametrize("config", [COPIES_ONLY, REBUILDING], ids=["copied", "rebuilt"])
@pytest.mark.parametrize("keeps_first", [False, True])
def test_a_loop_that_marks_no_steps_and_whose_graphs_overlap_has_passes(
    machine, config, keeps_first
):
    def job():
        model = machine.mlp(8)
        losses = [model(machine.batch()).square().mean()]

        def step():
            losses.append(model(machine.batch()).square().mean())
            losses.pop(-1 if keeps_first else 0).backward()
            for weight in model.parameters():
                weight.data.sub_(weight.grad)
                weight.grad = None

        for _ in range(70):
            step()
        assert growth(step, "passes") == [1] or not _native.open_devices()
        losses.pop().backward()
        return model.state_dict(), [it.grad for it in model.parameters()]

    machine.like_stock(job, config=config)


def test_the_history_of_lbfgs(heavy):
    def job():
        model = heavy.model(2)
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=4, tolerance_change=0)
        batch = heavy.batch()

        def closure():
            optimizer.zero_grad()
            (loss := (model(batch) - batch).square().mean()).backward()
            return loss

        return [optimizer.step(closure) for _ in range(4)], model.state_dict()

    assert heavy.like_stock(job)["bytes_spilled"] == 0


class Quantized(torch.Tensor):
    """A wrapper around integers and a scale."""

    def __new__(cls, integers, scale):
        return cls._make_wrapper_subclass(cls, integers.shape, device=integers.device)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return return_and_correct_aliasing(func, args, {}, cls(args[0].integers, args[0].scale))
        return func(*tree_map_only(cls, lambda it: it.integers * it.scale, args), **kwargs or {})


def test_the_inner_tensors_of_a_subclass(heavy):
    def job():
        size = (heavy.width, heavy.width)
        integers = [torch.randint(-9, 9, size, dtype=torch.int8) for _ in range(128)]
        weights = [Quantized(it.to(heavy.device), 0.01) for it in integers]
        gain = nn.Parameter(torch.ones(heavy.width, device=heavy.device))
        optimizer = torch.optim.SGD([gain], 0.01)

        def model(x):
            for weight in weights:
                x = (x @ weight).tanh() * gain
            return x

        def step():
            heavy.loss(model, 2).backward()
            optimizer.step()

        settles(step)
        return gain

    heavy.like_stock(job)


@pytest.mark.parametrize("rows", [2, 64])
def test_frozen_weights_arrive_ahead_of_the_rebuilds_that_dequantize_them(heavy, rows):
    def job():
        size = (heavy.width, heavy.width)
        integers = [torch.randint(-9, 9, size, dtype=torch.int8) for _ in range(160)]
        weights = [it.to(heavy.device, copy=True) for it in integers]
        gain = nn.Parameter(torch.ones(heavy.width, device=heavy.device))
        optimizer = torch.optim.SGD([gain], 0.01)
        del integers

        def model(x):
            for weight in weights:
                x = x + x @ weight.float() * gain / 1000
            return x

        def step():
            heavy.loss(model, rows).backward()
            optimizer.step()

        settles(step)
        return gain

    assert heavy.like_stock(job, config=REBUILDING)["recent"]["bytes_recomputed"] > 0


def test_buffers_an_average_and_the_casts_of_autocast(heavy):
    def job():
        model = heavy.model(24)
        for block in model:
            block.register_buffer("mask", torch.rand_like(block[0].weight))
            block.register_forward_hook(lambda it, _, y: y @ it.mask / heavy.width)
        average = copy.deepcopy(list(model.parameters()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            with torch.autocast(heavy.device, torch.bfloat16):
                loss = heavy.loss(model, 8)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(average, list(model.parameters()), 0.1)

        settles(step)
        return average, model.state_dict()

    heavy.like_stock(job, budget=16 * heavy.weight)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_weights_of_a_compiled_model(heavy, backend):
    def job():
        model = heavy.model(8)
        optimizer = torch.optim.AdamW(model.parameters())
        losses = settles(step_of(heavy, torch.compile(model, backend=backend), optimizer))
        return losses, model.state_dict(), torch._dynamo.utils.counters["stats"]["unique_graphs"]

    heavy.like_stock(job, budget=12 * heavy.weight)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_is_planned_by_its_period(heavy, cache, tmp_path):
    # As on a GPU, a page is half of a weight, so that fragments take much of the budget.
    config = tmp_path / "halomem.toml"
    config.write_text(f"{COPIES_ONLY.read_text()}[tiers.hbm]\npage_size = {heavy.weight // 2}\n")
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), heavy.width)

    def job():
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=5, num_attention_heads=4, **sizes))
        model.to(heavy.device).eval()
        prompt = torch.randint(4, heavy.width, (4, heavy.width // 4), device=heavy.device)
        options = {"cache_implementation": cache, "disable_compile": True, "pad_token_id": 0}
        return settles(
            lambda: model.generate(prompt, min_new_tokens=8, max_new_tokens=8, **options), 2
        )

    stats = heavy.like_stock(job, config=config)
    assert any(site["name"].endswith("q_proj.weight (parameter)") for site in stats["sites"])


@pytest.mark.parametrize("how", ["ddp", "ddp-views", "fsdp", "by hand"])
def test_what_collectives_use(heavy, how):
    def job():
        distributed = torch.distributed
        backend = "nccl" if heavy.device == "cuda" else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        model = inner = heavy.model(20)
        if how == "fsdp":
            from torch.distributed.fsdp import fully_shard

            mesh = distributed.init_device_mesh(heavy.device, (1,))
            for module in (*model, model):
                fully_shard(module, mesh=mesh)
        elif how != "by hand":
            model = nn.parallel.DistributedDataParallel(
                model, bucket_cap_mb=heavy.weight / 2**20, gradient_as_bucket_view=how != "ddp"
            )
        optimizer = torch.optim.AdamW(model.parameters())
        if how == "by hand":

            def reduce(*_):
                for parameter in inner.parameters():
                    distributed.all_reduce(parameter.grad, async_op=True).wait()

            optimizer.register_step_pre_hook(reduce)
        # A GPU ends a collective at its own pace, and nothing that it uses can leave before that.
        losses = settles(
            step_of(heavy, model, optimizer), 6, 1 if heavy.device == "cuda" else 1 / 4
        )
        return losses, [getattr(it, "_local_tensor", it) for it in inner.parameters()]

    heavy.like_stock(job)


SAVES = {
    "torch.save": lambda model, _: torch.save(model.state_dict(), io.BytesIO()),
    "safetensors": lambda model, path: safetensors.torch.save_model(model, path / "model"),
    "a copy": lambda model, _: [
        it.to("cpu", copy=True).sum() for it in model.state_dict().values()
    ],
    "evaluation": lambda model, _: torch.no_grad()(model)(model[0][0].weight[:4]),
}


@pytest.mark.parametrize("how", SAVES)
def test_the_step_after_a_checkpoint_follows_the_plan(heavy, tmp_path, how):
    def job():
        model = heavy.model()
        step = step_of(heavy, model, torch.optim.AdamW(model.parameters()))
        settles(step)
        SAVES[how](model, tmp_path)
        late, moved = growth(step, "bytes_on_demand", "bytes_moved")
        assert late <= moved / 10, (late, moved)
        return model.state_dict()

    heavy.like_stock(job)


@pytest.mark.parametrize("writes", [False, True])
def test_a_checksum_tells_whether_another_librarys_operator_has_written(heavy, writes):
    def job():
        weights = [heavy.batch(heavy.width) for _ in range(32)]

        # It writes as a kernel would, past the dispatcher's knowledge of the storage.
        row = "torch.from_dlpack(x)[0].add_(1)" if writes else "x[0]"
        unsaid = borrowing_operator(f"{row}.clone()")

        def step():
            return [unsaid(weight) for weight in weights]

        rows = settles(step)
        assert writes or growth(step, "bytes_written_back") == [0]
        return rows, weights

    heavy.like_stock(job, config=VERIFYING)


def test_lists_give_the_same_bits_in_pieces_whatever_is_in_them(heavy):
    def job():
        model = heavy.model()
        heavy.train(model, torch.optim.SGD(model.parameters(), 0.1))
        plain = [block[0].weight.data for block in model[:6]]
        odd = [plain[0].t(), plain[1][::2], plain[2].bfloat16(), plain[3].int(), plain[4][:0]]
        results = []
        for tensors in (plain, *([*plain[4:], it] for it in odd)):
            others = [(it * 3).contiguous() for it in tensors]
            results.append(torch._foreach_add(tensors, others, alpha=3))
            results.append(torch._foreach_mul(tensors, list(range(len(tensors)))))
        scalars = torch.arange(6.0, device="cpu")
        return results, torch._foreach_norm(plain), torch._foreach_addcmul(*[plain] * 3, scalars)

    heavy.like_stock(job)


def test_the_patches_can_be_undone(machine):
    def job():
        from halomem._torch import patches

        def look():
            adam = sys.modules["torch.optim.adam"]
            owners = adam, threading.Thread, torch.serialization, torch.UntypedStorage
            return [dict(vars(owner)) for owner in owners]

        before = look()
        halomem.enable(machine.budget, backend=machine.device)
        assert all(one != other for one, other in zip(look(), before, strict=True))
        patches.undo()
        return look() == before

    assert in_child(job)
