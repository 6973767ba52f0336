"""The parts of diffusion pipelines, narrower than those that were published."""

import diffusers
import torch

from .torch_export import BATCH, IMAGE, Recipe


def recipe(architecture: str) -> Recipe:
    latent, timestep = torch.randn(2, 4, 32, 32), (torch.tensor([10.0, 500.0]), BATCH)
    if architecture == "vae-decoder":
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            block_out_channels=(32, 64, 128),
        )
        inputs = {"latent": (latent, IMAGE)}
        return Recipe(vae, inputs, ["image"], lambda model, latent: model.decode(latent).sample)
    if architecture == "unet":
        model = diffusers.UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            block_out_channels=(128, 256),
            layers_per_block=1,
            cross_attention_dim=768,
        )
        text = torch.randn(2, 77, 768), BATCH
        inputs = {"sample": (latent, IMAGE), "timestep": timestep, "encoder_hidden_states": text}
    else:
        model = diffusers.DiTTransformer2DModel(num_layers=2, num_attention_heads=6)
        labels = torch.tensor([1, 2]), BATCH
        inputs = {"hidden_states": (latent, BATCH), "timestep": timestep, "class_labels": labels}
    return Recipe(model, inputs, ["noise"], lambda model, **tensors: model(**tensors).sample)
