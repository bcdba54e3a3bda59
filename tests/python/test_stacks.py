"""The examples, unmodified, under `halomem run`: the same bits as under `python`, on each rank."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import finished
from stacks import (
    EXAMPLES,
    HALOMEM,
    PYTHON,
    assert_like,
    launch,
    ranks_on,
    stock,
    torchrun_options,
)

# The third step is the first that follows a plan.
STEPS = ("--steps", 3)
STATE = ("parameter", "state")


def sizes(machine, tight):
    """The budget and the batch. The transformer's weights, gradients and state take 19 MiB."""
    if machine.device == "cuda":
        return ("12MiB", 2) if tight else ("512MiB", 256)
    return ("5MiB", 1) if tight else ("44MiB", 8)


budgets = pytest.mark.parametrize("tight", [False, True], ids=["activations", "state"])


def compare(machine, budget, *command, moved=(), python=PYTHON):
    with ThreadPoolExecutor() as beside:
        reference = beside.submit(stock, machine.device, *python, *command)
        job = launch(machine.device, *HALOMEM, "--budget", budget, *command)
    assert_like(job, reference.result(), moved=moved)
    return job


@budgets
def test_a_plain_loop(machine, tight):
    budget, batch = sizes(machine, tight)
    command = (EXAMPLES / "train_transformer.py", *STEPS, "--batch", batch)
    assert compare(machine, budget, *command, moved=(*STATE, "gradient") * tight).summaries == [""]


@budgets
def test_compile(machine, tight):
    budget, batch = sizes(machine, tight)
    # Inductor takes minutes over this model on a CPU. test_torch_features.py has it on a smaller.
    compiler = "inductor" if machine.device == "cuda" else "aot_eager"
    command = (EXAMPLES / "train_compiled.py", *STEPS, "--batch", batch, "--compiler", compiler)
    assert compare(machine, budget, *command, moved=["state"] * tight).summaries == [""]


@budgets
@pytest.mark.parametrize("strategy", ["ddp", "ddp-views", "fsdp"])
def test_torchrun(machine, strategy, tight):
    (budget, batch), ranks = sizes(machine, tight), ranks_on(machine.device)
    torchrun = ("-m", "torch.distributed.run", *torchrun_options(ranks))
    script = (EXAMPLES / "train_distributed.py", *STEPS, "--batch", batch, "--strategy", strategy)
    moved = () if not tight else ["state"] if strategy == "fsdp" else STATE
    job = compare(machine, budget, *torchrun, *script, moved=moved)
    assert len(job.steps) == ranks
    assert job.summaries == (["rank 0 of 2", "rank 1 of 2"] if ranks == 2 else [""])


@budgets
def test_lightning_in_mixed_precision(machine, tight):
    budget, batch = sizes(machine, tight)
    options = (*STEPS, "--batch", batch, "--precision", "bf16-mixed")
    compare(machine, budget, EXAMPLES / "train_lightning.py", *options, moved=STATE * tight)


@budgets
def test_lightning_starts_its_own_ranks(machine, tight):
    (budget, batch), ranks = sizes(machine, tight), ranks_on(machine.device)
    options = (*STEPS, "--batch", batch, "--devices", ranks, "--strategy", "ddp")
    job = compare(machine, budget, EXAMPLES / "train_lightning.py", *options, moved=STATE * tight)
    assert len(job.steps) == len(set(job.summaries)) == ranks


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """A folder with a Llama of 16 MiB with random weights, and a tokenizer of bytes."""
    folder = tmp_path_factory.mktemp("llama")
    source = """if True:
    import sys, torch
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM
    torch.manual_seed(0)
    sizes = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=6, num_attention_heads=4)
    LlamaForCausalLM(LlamaConfig(vocab_size=384, **sizes)).save_pretrained(sys.argv[1])
    ByT5Tokenizer().save_pretrained(sys.argv[1])
    """
    made = finished([*PYTHON, "-c", source, folder])
    assert made.returncode == 0, made.stderr
    return folder


@pytest.mark.parametrize("lora_rank", [64, 0], ids=["lora", "whole"])
def test_trainer(machine, small_model, tmp_path, lora_rank):
    script = (EXAMPLES / "finetune_lora.py", "--model", small_model, "--lora-rank", lora_rank)
    command = (*script, *STEPS, "--batch", 1, "--text", __file__, "--output")
    job = launch(machine.device, *HALOMEM, "--budget", "12MiB", *command, tmp_path / "ours")
    # On a CPU the pretrained weights are a mapping of their file, which is not our memory.
    moved = STATE if lora_rank or machine.device == "cuda" else ["state"]
    assert_like(job, stock(machine.device, *PYTHON, *command, tmp_path / "stock"), moved=moved)
    (ours,), (stocks,) = (tmp_path.glob(f"{name}/*.safetensors") for name in ("ours", "stock"))
    assert ours.read_bytes() == stocks.read_bytes()


@pytest.mark.parametrize("options", ["sft", "sft --qlora", "grpo"])
def test_trl(machine, small_model, options):
    script = (EXAMPLES / "finetune_trl.py", *options.split(), "--model", small_model)
    compare(machine, "24MiB", *script, *STEPS)


def test_lora_on_a_diffusion_model(machine):
    script = (EXAMPLES / "finetune_diffusion.py", "--layers", 3, *STEPS)
    compare(machine, "24MiB", *script, moved=["parameter"])


def test_generating_with_a_model_larger_than_the_budget(machine, small_model):
    command = (EXAMPLES / "generate.py", "--model", small_model, "--tokens", 12, "def main")
    job = launch(machine.device, *HALOMEM, "--budget", "10MiB", *command)
    assert job.output == launch(machine.device, *PYTHON, *command).output
    assert job.output.count(",") >= 11 and "Each pass copies" in job.errors
    assert "in host memory" not in job.errors


def test_pretrained_weights_follow_the_stock_loss_curve():
    source = """if True:
    from huggingface_hub import snapshot_download
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    print(snapshot_download("distilbert/distilgpt2", allow_patterns=files))
    """
    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("HF_HUB_OFFLINE is set, and it needs distilbert/distilgpt2")
    download = finished([*PYTHON, "-c", source])
    assert download.returncode == 0, download.stderr
    command = (EXAMPLES / "finetune_lora.py", "--model", download.stdout.strip())
    command += ("--steps", 4, "--batch", 1)
    job = launch("cpu", *HALOMEM, "--budget", "96MiB", *command)
    assert_like(job, stock("cpu", *PYTHON, *command))
    # With random weights it would be ln(50257), or 10.8.
    assert len(job.losses) == 4 and max(job.losses) < 6
