"""Losses over a large vocabulary, which run in tiles of rows and must keep stock's bits."""

import multiprocessing
from functools import partial

import extension
import pytest
import torch.nn.functional as F
from jobs import digest, growth, in_thread

import torch
from torch import nn

BATCH = 3
HIDDEN = 16


class Head:
    """Its logits take a fourth of the budget in bfloat16, so no whole loss fits."""

    def __init__(self, machine, vocabulary=2051):
        self.machine, self.device, self.vocabulary = machine, machine.device, vocabulary
        self.length = 1501 if machine.device == "cuda" else 171
        self.vocabulary *= 8 if machine.device == "cuda" else 1
        self.whole = BATCH * self.length * self.vocabulary * 4

    def logits(self, layer=None, dtype=torch.bfloat16):
        layer = layer or nn.Linear(HIDDEN, self.vocabulary, device=self.device, dtype=dtype)
        return layer(torch.randn(BATCH, self.length, HIDDEN, device=self.device, dtype=dtype) * 4)

    def labels(self):
        labels = torch.randint(self.vocabulary, (BATCH, self.length), device=self.device)
        labels[:, ::7] = -100
        return labels

    def train(self, loss_of, dtype=torch.bfloat16):
        layer = nn.Linear(HIDDEN, self.vocabulary, device=self.device, dtype=dtype)
        optimizer, seen = torch.optim.SGD(layer.parameters(), 0.1), []
        for _ in range(3):
            loss = loss_of(self, self.logits(layer, dtype), self.labels())
            loss.backward(torch.rand_like(loss))
            seen.append(digest([loss, layer.weight.grad, layer.bias.grad]))
            optimizer.step()
            optimizer.zero_grad()
        return seen

    def like_stock(self, job, wholes=2.0):
        return self.machine.like_stock(job, moves=False, budget=int(wholes * self.whole))


@pytest.fixture
def head(machine):
    return Head(machine)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def weights(head):
    return torch.randint(1, 9, (head.vocabulary,), device=head.device) / 7


def picked(log_probabilities, labels):
    return log_probabilities.gather(-1, labels.clamp(0)[..., None]).squeeze(-1)


def distillation(head, logits, _):
    with torch.no_grad():
        teacher = F.softmax(head.logits().float() / 2, -1)
    return F.kl_div(F.log_softmax(logits.float() / 2, -1), teacher, reduction="none").sum(-1).mean()


def each_sequence(_, logits, labels):
    rows = [
        picked(F.log_softmax(it, -1), own) for it, own in zip(logits.float(), labels, strict=True)
    ]
    return torch.stack(rows).mean()


LOSSES = {
    "plain": lambda _, x, y: entropy(x.float(), y),
    "shifted": lambda _, x, y: entropy(x.float()[..., :-1, :].contiguous(), y[..., 1:]),
    "shifted first": lambda _, x, y: entropy(x[:, 1:].float(), y[:, :-1]),
    "half": lambda _, x, y: entropy(x, y),
    "sum": lambda _, x, y: entropy(x.float(), y, reduction="sum"),
    "none": lambda _, x, y: entropy(x.float(), y, reduction="none"),
    "ignored class": lambda _, x, y: entropy(x.float(), y.clamp(0), ignore_index=0),
    "weights": lambda it, x, y: entropy(x.float(), y, weight=weights(it)),
    "smoothing": lambda _, x, y: entropy(x.float(), y, label_smoothing=0.1),
    "smoothing and weights": lambda it, x, y: entropy(
        x.float(), y, weight=weights(it), label_smoothing=0.1, reduction="none"
    ),
    "temperature": lambda _, x, y: picked((x.float() / 0.7).log_softmax(-1), y).sum(-1),
    "gather": lambda _, x, y: -F.logsigmoid(picked(x.float().log_softmax(2), y).sum(1) / 900),
    "logsumexp": lambda _, x, y: picked(x, y) - x.float().logsumexp(-1),
    "part of the vocabulary": lambda _, x, y: entropy(x[..., :-3].float(), y.clamp(max=99)),
    "distillation": distillation,
}
# These need one or two of their tensors whole.
PARTLY_TILED = {
    "capped": lambda _, x, y: entropy((torch.tanh(x / 30) * 30).float(), y),
    "each sequence": each_sequence,
    "total": lambda it, x, _: F.kl_div(
        x.float().log_softmax(-1), it.logits().detach().float().softmax(-1), reduction="batchmean"
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[pytest.mark.quick] * (it == "shifted")) for it in LOSSES]
)
def test_a_loss_that_does_not_fit_keeps_its_bits_and_spills_nothing(head, name):
    stats = head.like_stock(lambda: head.train(LOSSES[name]), 2.4 if name == "distillation" else 2)
    assert stats["bytes_tiled"] >= 3 * head.whole
    assert stats["bytes_spilled"] == 0


@pytest.mark.parametrize("name", PARTLY_TILED)
def test_a_loss_with_a_part_that_runs_whole(head, name):
    assert head.like_stock(lambda: head.train(PARTLY_TILED[name]), 2.9)["bytes_tiled"] > 0


def test_under_autocast(head):
    def loss(_, logits, labels):
        with torch.autocast(head.device, torch.bfloat16):
            return entropy(logits, labels)

    assert head.like_stock(lambda: head.train(loss), 1.6)["bytes_tiled"] > 0


def test_the_gradient_takes_the_place_of_logits_that_nobody_has(head):
    def job(keeps):
        logits = head.logits()
        loss, kept = entropy(logits.float(), head.labels()), logits.detach() if keeps else None
        logits.register_hook(lambda it: seen.append(digest(it[1, 2])))
        del logits
        loss.backward()
        return seen, kept

    seen = []
    runs = [head.like_stock(partial(job, keeps), 2.5) for keeps in (False, True)]
    peaks = [it["fast"]["used"]["high_water"] for it in runs]
    assert peaks[0] + head.whole // 2 <= peaks[1] + head.whole // 50


def test_a_loss_that_fits_runs_whole(head):
    assert head.like_stock(lambda: head.train(LOSSES["plain"]), 6)["bytes_tiled"] == 0


def on_side_stream(action):
    if not torch.cuda.is_initialized():
        return action()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        result = action()
    torch.cuda.current_stream().wait_stream(side)
    return result


def saved_and_loaded(tensor, folder):
    torch.save(tensor, folder / "tensor.pt")
    return torch.load(folder / "tensor.pt")


READERS = {
    "operator": lambda it, _: it.topk(2).values,
    "argmax": lambda it, _: it.argmax(-1),
    "list": lambda it, _: it[1, 5].tolist(),
    "text": lambda it, _: repr(it.detach()),
    "numpy": lambda it, _: float(it.detach().cpu().numpy()[2, 3].sum()),
    "dlpack": lambda it, _: torch.from_dlpack(it.detach()),
    "file": saved_and_loaded,
    "transposed": lambda it, _: it.transpose(0, 1) * 2,
    "pool": lambda it, _: F.max_pool1d(it.detach(), 64),
    "thread": lambda it, _: in_thread(lambda: it.topk(2).values),
    "stream": lambda it, _: on_side_stream(lambda: it.topk(2).values),
    "write": lambda it, _: it.data[:, 3].zero_(),
    "write to all": lambda it, _: it.data.mul_(0.5).amax(-1),
}


@pytest.mark.parametrize("name", READERS)
def test_a_script_that_reads_an_intermediate(head, name, tmp_path):
    def job():
        seen = []

        def loss(_, logits, labels):
            floats = logits.float()
            log_probabilities = floats.log_softmax(-1)
            loss = picked(log_probabilities, labels).mean()
            seen.append(digest(READERS[name](log_probabilities, tmp_path)))
            return loss

        return head.train(loss), seen

    assert head.like_stock(job, 2.9)["bytes_tiled"] > 0


WRITERS = {
    "operator": lambda it: it.data.zero_(),
    "address": lambda it: torch.from_dlpack(it.detach()).zero_(),
    "thread": lambda it: in_thread(it.data.neg_),
    "stream": lambda it: on_side_stream(it.data.neg_),
    "freed": lambda it: it.untyped_storage().resize_(0),
    "shared": lambda it: it.detach().share_memory_().data.zero_(),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_logits_change_after_their_cast(head, name):
    def loss(_, logits, labels):
        floats = logits.float()
        WRITERS[name](logits)
        return entropy(floats, labels)

    assert head.like_stock(lambda: head.train(loss), 2.9)["bytes_tiled"] > 0


def test_the_labels_change_after_the_loss(head):
    def loss(_, logits, labels):
        scale = torch.rand(BATCH, head.length, 1, device=head.device)
        loss = entropy(logits.float() + scale, labels)
        scale.zero_()
        labels.data.fill_(1)
        return loss

    assert head.like_stock(lambda: head.train(loss))["bytes_tiled"] > 0


def test_two_backwards_and_a_second_derivative(head):
    def job():
        logits = head.logits().detach().requires_grad_()
        loss = entropy(logits.float(), head.labels())
        (first,) = torch.autograd.grad(loss, logits, create_graph=True)
        (loss + first.float().sum(-1).square().sum()).backward()
        return first, logits.grad

    assert head.like_stock(job, 2.9)["bytes_tiled"] > 0


def test_a_wrong_label_raises_stocks_error(head):
    if head.device == "cuda":
        pytest.skip("a GPU's assertion ends the process")

    def job():
        with pytest.raises(IndexError) as error:
            entropy(head.logits().float(), head.labels() + head.vocabulary)
        return str(error.value), head.train(LOSSES["plain"])

    assert head.like_stock(job)["bytes_tiled"] > 0


def test_other_misuses_raise_at_once(head):
    def job():
        floats = head.logits().detach().float()
        with pytest.raises(RuntimeError, match="single memory location"):
            floats.sub_(floats[0])
        if head.device == "cpu":
            places = torch.full((BATCH, head.length, 1), head.vocabulary)
            with pytest.raises(RuntimeError, match="out of bounds for dimension 2"):
                floats.neg().scatter_add_(-1, places, places.float())
        return floats

    head.like_stock(job, 2.9)


def test_a_dimension_of_one_element_has_stocks_stride(head):
    def job():
        logits, seen = head.logits().detach().flatten(0, 1)[None], []
        entropy(logits.float(), head.labels())
        for view in (logits[:, :-1], logits.transpose(0, 1), logits[..., None, :]):
            for make in (torch.Tensor.float, torch.clone, torch.exp, lambda it: it * 2):
                seen.append(make(view).stride())
        return seen

    assert head.like_stock(job, 2.9)["bytes_tiled"] > 3 * head.whole


def test_a_forked_worker_reads_an_intermediate(head):
    if head.device == "cuda":
        pytest.skip("a forked child can't use CUDA")

    def job():
        floats, context = head.logits().float().detach(), multiprocessing.get_context("fork")
        answers = context.SimpleQueue()
        worker = context.Process(target=lambda: answers.put(floats[2, 9].tolist()))
        worker.start()
        return answers.get()

    head.like_stock(job)


def test_nothing_is_deferred_that_an_extension_could_read_unseen(head):
    def job():
        # The first call loads it.
        return [digest(extension.copy_after_allocating(head.logits().float(), 1)) for _ in (0, 1)]

    extension.library()
    assert head.like_stock(job, 2.9)["bytes_tiled"] == 0


@pytest.mark.parametrize("kind", ["composite", "autograd"])
def test_an_operator_with_no_back_end_gets_a_deferred_tensor_whole(head, kind):
    def job():
        copy_of = getattr(extension.registered(), kind)
        return [digest(copy_of(head.logits().float())) for _ in (0, 1)]

    extension.library("registered")
    head.like_stock(job, 2.9)


def test_a_wide_layer_is_tried_once(head):
    def job():
        def step():
            hidden = (head.logits() * 2).float()
            (hidden @ torch.ones(head.vocabulary, 1, device=head.device)).sum().backward()

        return [growth(step, "bytes_tiled")[0] for _ in range(3)]

    first, *later = head.machine.run(job, budget=3 * head.whole)[0]
    assert first > 0 and later == [0, 0]
