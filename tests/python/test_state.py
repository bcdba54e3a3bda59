"""Parameters, gradients and optimizer state that don't fit the budget."""

import copy
import io
import random
import warnings
from datetime import timedelta

import halomem
import pytest
import safetensors.torch
from halomem import _native
from jobs import COPIES_ONLY, MIB, REBUILDING, VERIFYING, digest, growth
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import torch
from torch import nn

OPTIMIZERS = {
    "fused AdamW": lambda p: torch.optim.AdamW(p, fused=True),
    "foreach Adam": lambda p: torch.optim.Adam(p, foreach=True, amsgrad=True),
    "plain SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, foreach=False),
    "Adagrad": torch.optim.Adagrad,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ten_steps_give_the_same_weights_and_state_and_settle_into_a_plan(heavy, name):
    def job():
        model = heavy.model()
        optimizer = OPTIMIZERS[name](model.parameters())
        heavy.train(model, optimizer, 7)
        keys = "bytes_spilled", "bytes_on_demand", "bytes_moved"
        spilled, late, moved = growth(lambda: heavy.train(model, optimizer, 3), *keys)
        assert spilled == 0 and late <= moved / 10, (spilled, late, moved)
        return model.state_dict(), optimizer.state_dict()["state"]

    slow = heavy.like_stock(job)["slow"]
    assert slow["reserved"]["high_water"] < 1.15 * slow["used"]["high_water"]


@pytest.mark.parametrize("config", [COPIES_ONLY, REBUILDING, VERIFYING])
def test_steps_that_never_repeat_turn_from_remapping_to_clearing(heavy, config):
    def job():
        model, dice, losses = heavy.model(16), random.Random(0), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def train(steps):
            for _ in range(steps):
                x = heavy.batch(dice.randrange(heavy.width // 2, heavy.width))
                for block in model:
                    x = block(x).repeat(6, 1, 1).mean(0)
                    # Only copies that have ended can make way.
                    losses.append(x.mean().item())
                x.square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        train(2)
        before, after = (growth(lambda: train(6), "remaps")[0] for _ in range(2))
        assert after * 2 <= before, (before, after)
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    heavy.like_stock(job, config=config, budget=32 * heavy.weight)


@pytest.mark.parametrize("policy", [name for name in _native.policies() if name != "halo"])
def test_each_other_policy(heavy, policy):
    def job():
        model = heavy.model()
        return heavy.train(model, torch.optim.AdamW(model.parameters()), 4)

    moves = policy not in ("prefer-fast", "slow-only", "interleave")
    assert (heavy.like_stock(job, moves=moves, policy=policy)["bytes_moved"] > 0) == moves


def test_verify_passes_sound_moves_of_state(heavy):
    def job():
        model = heavy.model()
        return heavy.train(model, torch.optim.AdamW(model.parameters()), 4)

    heavy.like_stock(job, config=VERIFYING)


@pytest.mark.quick
def test_state_that_the_first_step_creates_leaves_and_the_weights_stay(heavy):
    def job():
        # A weight whose update waits for the next forward idles as long as its state.
        _native.set_postponing(False)
        model = heavy.model(16)
        return heavy.train(model, torch.optim.AdamW(model.parameters(), fused=True), 12)

    stats = heavy.like_stock(job, budget=52 * heavy.weight)
    moved = {site["name"]: site["bytes_moved"] for site in stats["sites"]}
    assert moved["*.*.weight (state)"] > 5 * moved["*.*.weight (parameter)"], moved
    assert stats["bytes_spilled"] <= 4 * heavy.weight


def test_frozen_weights_stream_in_and_leave_with_no_transfer(heavy):
    def job():
        model = heavy.model()
        for block in model:
            block[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)

        def train(steps):
            for _ in range(steps):
                x = heavy.batch(8)
                for block in model:
                    x = checkpoint(block, x, use_reentrant=False)
                x.square().mean().backward()
                optimizer.step()

        train(6)
        out, back, spilled = growth(
            lambda: train(2), "bytes_written_back", "bytes_fetched", "bytes_spilled"
        )
        # A weight that a fragment displaces for the first time has no copy yet.
        assert spilled == 0 and out <= back / 8 and (back > 0) == bool(_native.open_devices())
        return model.state_dict()

    heavy.like_stock(job)


@pytest.mark.quick
def test_accumulation_clipping_scaling_and_a_schedule(heavy):
    def job():
        model, calls, norms = heavy.model(), [], []
        groups = [
            {"params": model[:8].parameters(), "lr": 0.01},
            {"params": model[8:].parameters()},
        ]
        optimizer = torch.optim.AdamW(groups, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6)
        scaler, own_groups = torch.amp.GradScaler(heavy.device), optimizer.param_groups
        optimizer.register_step_post_hook(lambda *_: calls.append(len(optimizer.param_groups)))
        for step in range(5):
            for _ in range(2):
                scaler.scale(heavy.loss(model) * (float("inf") if step == 2 else 1)).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).nan_to_num())
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
        assert type(optimizer) is torch.optim.AdamW and optimizer.param_groups is own_groups
        return model.state_dict(), norms, calls, schedule.get_last_lr(), scaler.get_scale()

    heavy.like_stock(job)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
def test_a_closure_runs_as_often_as_it_would(heavy, kind):
    def job():
        model, calls = heavy.model(), []
        optimizer = kind(
            model.parameters(), **({"max_iter": 2} if kind is torch.optim.LBFGS else {})
        )

        def closure():
            optimizer.zero_grad()
            calls.append(heavy.loss(model))
            calls[-1].backward()
            return calls[-1]

        return [optimizer.step(closure) for _ in range(2)], calls, model.state_dict()

    heavy.like_stock(job)


@pytest.mark.quick
def test_print_save_copy_and_resume(heavy, tmp_path):
    def start():
        model = heavy.model()
        return model, torch.optim.AdamW(model.parameters())

    def first():
        model, optimizer = start()
        heavy.train(model, optimizer)
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "checkpoint")
        whole = io.BytesIO()
        torch.save(model, whole)
        whole.seek(0)
        copies = [torch.load(whole, weights_only=False), copy.deepcopy(model)]
        seen = [[str(p) for p in model.parameters()], [digest(c.state_dict()) for c in copies]]
        seen.append(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
        del copies
        torch.manual_seed(1)
        return heavy.train(model, optimizer, 1), dict(sorted(seen.pop().items())), seen

    def resumed():
        model, optimizer = start()
        for target, state in zip(
            (model, optimizer), torch.load(tmp_path / "checkpoint"), strict=True
        ):
            target.load_state_dict(state)
        torch.manual_seed(1)
        return heavy.train(model, optimizer, 1)

    expected = heavy.machine.stock(first)
    assert heavy.run(first)[0] == expected
    assert heavy.machine.stock(resumed) == heavy.run(resumed)[0] == expected[0]


WRITES = [
    lambda p, x: p.data.mul_(1 + x),
    lambda p, x: p.detach().add_(x),
    lambda p, x: p.data[3, 5:6].fill_(x),
    lambda p, x: torch._foreach_add_([p.data], x),
    lambda p, x: setattr(p, "data", p.data * (1 - x)),
    lambda p, x: p.grad is None or p.grad.data.mul_(x),
]


@pytest.mark.parametrize("seed", range(3))
def test_no_write_is_lost_among_random_reads_writes_and_moves(heavy, seed):
    def job():
        dice, seen, views = random.Random(seed), [], {}
        model, teacher = heavy.model(20), heavy.model(12).requires_grad_(False)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        weights = [block[0].weight for block in (*model, *teacher)]
        if _native.open_devices():
            _native.delay_copies(0, *[timedelta(microseconds=300)] * 2)

        def meddle(among, writes):
            for _ in range(2):
                weight = dice.choice(among)
                dice.choice(writes)(weight, dice.random() / 100)
                seen.append(digest(dice.choice(weights)[7]))

        # Inside a forward, only what autograd has not saved may change.
        for block in teacher[::3]:
            block.register_forward_hook(lambda *_: meddle(weights[20:], WRITES[:4]))
        for step in range(8):
            loss = (model(heavy.batch()) - teacher(heavy.batch())).square().mean()
            loss.backward()
            meddle(weights, WRITES)
            optimizer.step()
            meddle(weights, WRITES)
            optimizer.state[dice.choice(weights[:20])]["exp_avg"].data.mul_(0.5)
            optimizer.zero_grad(set_to_none=step % 3 != 1)
            for view in views.values():
                view.add_(0.001)
            views[step % 2] = dice.choice(weights).detach()[1]
        return seen, model.state_dict(), teacher.state_dict(), optimizer.state_dict()["state"]

    heavy.like_stock(job, config=REBUILDING if seed == 0 else COPIES_ONLY)


def test_an_ema_load_state_dict_and_merging_into_frozen_weights(heavy):
    def job():
        model = heavy.model()
        model[:16].requires_grad_(False)
        optimizer = torch.optim.SGD(model[16:].parameters(), lr=0.1)
        average = torch.optim.swa_utils.AveragedModel(
            model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
        )
        first = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}

        def between(step):
            average.update_parameters(model)
            if step == 3:
                model.load_state_dict(first)
            if step == 4:
                for block in model[:16]:
                    block[0].weight.data += heavy.batch(4).T @ heavy.batch(4) / 1000

        return heavy.train(model, optimizer, 7, between), average(heavy.batch())

    heavy.like_stock(job)


@pytest.mark.parametrize("how", ["to", "from_pretrained"])
def test_loading_a_model_bigger_than_the_budget(heavy, tmp_path, how):
    config = LlamaConfig(
        vocab_size=heavy.width,
        hidden_size=heavy.width,
        intermediate_size=heavy.width,
        num_hidden_layers=5,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    heavy.machine.stock(lambda: LlamaForCausalLM(config).save_pretrained(tmp_path))

    def job():
        if how == "to":
            model = LlamaForCausalLM(config).to(heavy.device)
        else:
            model = LlamaForCausalLM.from_pretrained(tmp_path).to(heavy.device)
        tokens = torch.randint(heavy.width, (2, 16), device=heavy.device)
        generated = model.generate(tokens, max_new_tokens=3)
        optimizer = torch.optim.AdamW(model.train().parameters())
        for _ in range(4):
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return generated, model.state_dict()

    heavy.like_stock(job)


def test_two_models_and_two_optimizers(heavy):
    def job():
        models = heavy.model(16), heavy.model(16)
        optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        for _ in range(4):
            fake = models[0](heavy.batch())
            for optimizer, made in zip(optimizers[::-1], (fake.detach(), fake), strict=True):
                optimizer.zero_grad()
                models[1](made).square().mean().backward()
                optimizer.step()
        return [model.state_dict() for model in models]

    heavy.like_stock(job)


def test_an_optimizer_step_inside_backward(heavy):
    def job():
        model = heavy.model()
        optimizers = {p: torch.optim.Adam([p], foreach=False) for p in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        for _ in range(4):
            heavy.loss(model).backward()
        return model.state_dict()

    heavy.like_stock(job)


def test_a_new_length_each_step_still_prefetches(heavy):
    def job():
        model = heavy.model()
        optimizer = torch.optim.AdamW(model.parameters())

        def train(lengths):
            for rows in lengths:
                heavy.loss(model, rows).backward()
                optimizer.step()
                optimizer.zero_grad()

        train([90, 70, 100, 80])
        late, moved = growth(lambda: train([75, 95, 85]), "bytes_on_demand", "bytes_moved")
        assert late <= moved / 4, (late, moved)
        return model.state_dict()

    heavy.like_stock(job)


def test_a_compiled_model_keeps_its_graph(heavy):
    def job():
        model = heavy.model(10)
        compiled = torch.compile(model, backend="aot_eager")
        result = heavy.train(compiled, torch.optim.AdamW(model.parameters()), 4)
        return result, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    heavy.like_stock(job, budget=32 * heavy.weight)


class Functional(nn.Module):
    """Uses its children's weights without calling them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        for block in self.model:
            x = block[1](nn.functional.linear(x, block[0].weight))
        return x


def test_weights_that_are_used_outside_their_modules_come_back(heavy):
    def job():
        model = Functional(heavy.model())
        model.model.requires_grad_(False)
        for _ in range(5):
            model(heavy.batch(8))
        return growth(lambda: model(heavy.batch(8)), "bytes_fetched", "bytes_on_demand")

    fetched, late = heavy.run(job)[0]
    assert fetched >= 8 * heavy.weight and late <= fetched / 4


def test_rules_keep_tensors_in_their_tiers_and_an_idle_rule_gets_a_warning(heavy, tmp_path):
    (tmp_path / "c.toml").write_text("""
        [[rules]]
        module = "3?"
        kind = "parameter"
        tier = "fast"
        [[rules]]
        kind = "state"
        tier = "host"
        [[rules]]
        module = "decoder.*"
        tier = "host"
    """)

    def job():
        model, places = heavy.model(), set()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def note(_):
            places.add(
                (
                    model[31][0].weight.data_ptr(),
                    optimizer.state[model[0][0].weight]["exp_avg"].data_ptr(),
                )
            )

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = heavy.train(model, optimizer, 5, note)
        if _native.open_devices():
            said = [str(w.message) for w in caught if "halomem" in str(w.message)]
            assert len(said) == 1 and "c.toml:9: the rule matches no" in said[0], said
            state = next(s for s in halomem.stats()["sites"] if s["name"].endswith("(state)"))
            assert len(places) == 1 and state["bytes_moved"] <= 64 * heavy.weight
        return result

    heavy.like_stock(job, config=tmp_path / "c.toml")


def test_rules_that_pin_more_than_the_budget_get_an_error_with_both_sizes(heavy, tmp_path):
    def job():
        model = nn.Sequential(*[block[0] for block in heavy.model()])
        with pytest.raises(halomem.HalomemError) as caught:
            model(heavy.batch())
        return str(caught.value)

    (tmp_path / "c.toml").write_text("[[rules]]\nkind = 'parameter'\ntier = 'fast'")
    message = heavy.run(job, config=tmp_path / "c.toml")[0]
    assert f"keep {32 * (heavy.weight + 4 * heavy.width) / MIB:.2f} MiB" in message
    assert f"the budget is {heavy.budget / MIB:.2f} MiB" in message


@pytest.mark.parametrize(
    ("policy", "returned"),
    [
        (lambda _: None, "None"),
        (lambda _: [1, 2], "2 numbers"),
        (lambda gaps: [float("nan")] * len(gaps), "a NaN"),
    ],
)
def test_a_policy_in_python_is_told_what_is_wrong_with_its_scores(machine, policy, returned):
    with pytest.raises(AssertionError, match=f"ValueError: the policy .* it returned {returned}"):
        machine.run(lambda: machine.train(machine.mlp(), 5), policy=policy)


def test_a_policy_in_python_is_asked_once_a_plan_and_obeyed(heavy):
    asked = []

    def weights_first(gaps):
        asked.append({gap["kind"] for gap in gaps})
        return [gap["kind"] == "parameter" for gap in gaps]

    def job():
        model = heavy.model(16)
        result = heavy.train(model, torch.optim.AdamW(model.parameters(), fused=True), 12)
        assert len(asked) <= 4 and (not asked or {"parameter", "state"} <= asked[-1])
        return result

    stats = heavy.like_stock(job, budget=60 * heavy.weight, policy=weights_first)
    moved = {site["name"]: site["bytes_moved"] for site in stats["sites"]}
    assert stats["policy"] == "python" and moved["*.*.weight (parameter)"] > 12 * 8 * heavy.weight


@pytest.mark.parametrize(("policy", "steps"), [("halo", 2), ("lru", 5)])
def test_evictions_with_no_plan_pin_little_more_than_the_excess(heavy, policy, steps):
    def job():
        model = heavy.model()
        return heavy.train(model, torch.optim.AdamW(model.parameters(), fused=True), steps)

    stats = heavy.like_stock(job, budget=80 * heavy.weight, policy=policy)
    excess = stats["bytes_needed"] - stats["fast"]["budget"]
    assert excess > 48 * heavy.weight and stats["slow"]["reserved"]["high_water"] < 1.3 * excess


@pytest.mark.parametrize(("policy", "host"), [("halo", 2000), ("halo", 500), ("lru", 2000)])
def test_frozen_weights_of_mixed_sizes_pin_little_more_than_the_excess(heavy, policy, host):
    def job():
        # As in a diffusion transformer, the early blocks have the largest weights.
        blocks = [(6, 1, 1, 1, 1, 4, 4)] * 38 + [(3, 1, 1, 1, 4, 5)] * 38
        sizes = [(size * heavy.width // 2, heavy.width) for block in blocks for size in block]
        weights = [torch.randn(size, device=heavy.device) / heavy.width for size in sizes]
        gradients = []
        for _ in range(4):
            x = start = heavy.batch(4).requires_grad_()
            for weight in weights:
                x = x + (x @ weight.T)[:, : heavy.width // 2].repeat(1, 2)
            gradients += torch.autograd.grad(x.square().sum(), start)
            halomem.step()
        return gradients

    budgets = {"budget": 300 * heavy.weight, "host_budget": host * heavy.weight}
    stats = heavy.like_stock(job, policy=policy, **budgets)
    excess = stats["bytes_needed"] - stats["fast"]["budget"]
    # A GPU's plan follows measured times, and so does the room that it keeps for prefetches.
    most = (1.4 if heavy.device == "cuda" else 1.3) * excess
    assert excess > 64 * heavy.weight and stats["slow"]["reserved"]["high_water"] < most


def test_activations_take_the_place_of_copies_that_frozen_weights_no_longer_need(heavy):
    def job():
        model = heavy.model(64).requires_grad_(False)
        gradients = []
        for _ in range(4):
            x = start = heavy.batch(heavy.width // 4).requires_grad_()
            for block in model:
                x = checkpoint(block, x, use_reentrant=False)
            gradients += torch.autograd.grad(x.square().sum(), start)
            halomem.step()
        return gradients

    stats = heavy.like_stock(job, budget=48 * heavy.weight)
    excess = stats["bytes_needed"] - stats["fast"]["budget"]
    assert excess > 24 * heavy.weight and stats["slow"]["reserved"]["high_water"] < 1.5 * excess


def test_what_only_the_first_steps_have_pinned_is_given_back(heavy):
    def job():
        for _ in [torch.zeros(heavy.weight // 4, device=heavy.device) for _ in range(200)]:
            pass
        model = heavy.model(8)
        return heavy.train(model, torch.optim.AdamW(model.parameters()), 17)

    pinned = heavy.like_stock(job)["slow"]["reserved"]
    assert pinned["high_water"] > 170 * heavy.weight and pinned["current"] < 60 * heavy.weight
