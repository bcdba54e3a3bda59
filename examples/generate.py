"""Generates text with a language model, which may be larger than the budget.

halomem run --budget 256MiB examples/generate.py "Once upon a time"
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()

    set_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # On a CPU, weights that need no copy would stay a mapping of their file, outside any budget.
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device)
    for parameter in model.parameters() if device == "cpu" else ():
        parameter.data = parameter.data.clone()
    result = model.generate(
        **tokenizer(options.prompt, return_tensors="pt").to(device),
        do_sample=True,
        min_new_tokens=options.tokens,
        max_new_tokens=options.tokens,
        return_dict_in_generate=True,
        output_logits=True,
    )
    print(ascii(tokenizer.decode(result.sequences[0])))
    entropies = torch.distributions.Categorical(logits=torch.cat(result.logits)).entropy()
    print("entropy of each token:", entropies.tolist())


if __name__ == "__main__":
    main()
