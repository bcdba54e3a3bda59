"""Trains LoRA on a diffusion transformer of the Flux family, by flow matching on random latents.

halomem run --budget 64MiB examples/finetune_diffusion.py
"""

import argparse

from diffusers import FluxTransformer2DModel
from peft import LoraConfig

import torch

CHANNELS, TEXT_WIDTH, SIDE, WORDS = 16, 64, 12, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="of each of the two kinds of block")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    model = FluxTransformer2DModel(
        in_channels=CHANNELS,
        num_layers=options.layers,
        num_single_layers=options.layers,
        attention_head_dim=64,
        num_attention_heads=4,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        axes_dims_rope=(16, 24, 24),
    ).requires_grad_(False)
    model.add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], 1e-3)
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(SIDE))] * 2)

    for step in range(options.steps):
        latents, noise = torch.randn(2, options.batch, SIDE * SIDE, CHANNELS)
        text, time = torch.randn(options.batch, WORDS, TEXT_WIDTH), torch.rand(options.batch)
        velocity = model(
            hidden_states=latents.lerp(noise, time[:, None, None]),
            encoder_hidden_states=text,
            pooled_projections=text.mean(1),
            timestep=time,
            img_ids=places,
            txt_ids=torch.zeros(WORDS, 3),
        ).sample
        loss = (velocity - (noise - latents)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
