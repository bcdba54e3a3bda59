"""Trains a language model with TRL, by SFT on padded batches or by GRPO, in full or with QLoRA.

halomem run --budget 1GiB examples/finetune_trl.py sft --qlora
halomem run --budget 1GiB examples/finetune_trl.py grpo
"""

import argparse
import tempfile
from typing import Any

import corpus
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, set_seed

import torch


def letters(completions: list[str], **_: Any) -> list[float]:
    """GRPO's reward: how many different characters a completion has."""
    return [float(len(set(completion))) for completion in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["sft", "grpo"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--qlora", action="store_true", help="train LoRA on NF4 weights")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    set_seed(0)
    has_gpu = torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        options.model,
        quantization_config=nf4 if options.qlora else None,
        device_map="cuda" if has_gpu else "cpu",
    )
    lora = LoraConfig(r=64, target_modules="all-linear", task_type="CAUSAL_LM")
    parts = {"processing_class": tokenizer, "peft_config": lora if options.qlora else None}
    paragraphs = corpus.read().decode(errors="replace").split("\n\n")[:256]
    paragraphs = [text for text in paragraphs if text.strip()]

    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "max_steps": options.steps,
            "per_device_train_batch_size": 4,
            "gradient_checkpointing": False,
            "bf16": has_gpu,
            "use_cpu": not has_gpu,
            "save_strategy": "no",
            "logging_steps": 1,
            "disable_tqdm": True,
            "report_to": [],
        }
        if options.method == "sft":
            data = Dataset.from_dict({"text": paragraphs})
            arguments = trl.SFTConfig(scratch, max_length=128, **settings)
            trainer = trl.SFTTrainer(model, arguments, train_dataset=data, **parts)
        else:
            data = Dataset.from_dict({"prompt": [text[:24] for text in paragraphs]})
            arguments = trl.GRPOConfig(
                scratch, num_generations=4, max_completion_length=16, **settings
            )
            trainer = trl.GRPOTrainer(model, letters, arguments, train_dataset=data, **parts)
        trainer.train()


if __name__ == "__main__":
    main()
