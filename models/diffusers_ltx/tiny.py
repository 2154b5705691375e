"""A tiny LTX-2.5 pipeline with random weights, built with no download.

It has the released pipeline's classes, block types and compression ratios, so it takes every code path that the real
one does. It makes only noise. Every builder here draws from torch's global generator.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2DurationHead
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .folder import class_named

LATENT_CHANNELS = 16
_TEXT_LAYERS = 2
_TEXT_WIDTH = 32
_SPECIAL_TOKENS = ("<pad>", "<eos>")
TEXT_CONFIG = {
    "vocab_size": len(_SPECIAL_TOKENS) + 256,
    "hidden_size": _TEXT_WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": _TEXT_LAYERS,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
VAE_CONFIG = {
    "latent_channels": LATENT_CHANNELS,
    "block_out_channels": (16, 16, 32, 32),
    "layers_per_block": (1,) * 5,
    "decoder_causal": False,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
_ADDED = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
_SINCE_2_0 = dict.fromkeys((*_ADDED, "use_keyframes_abs_pos_embedding"), True)
_SINCE_2_0 |= {"use_prompt_embeddings": False, "ff_bias": False}
AS_LTX_2_0 = {switch: not value for switch, value in _SINCE_2_0.items()} | {"rope_type": "interleaved"}

M = TypeVar("M", bound=torch.nn.Module)


@dataclass(frozen=True)
class Size:
    """The transformer's size. Audio heads are half as wide as video heads."""

    heads: int = 4
    head_dim: int = 16
    layers: int = 2

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


def save_pipeline(folder: Path, size: Size) -> Path:
    """Write the pipeline in the released folder's layout. The same size gives the same files."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        text_config = transformers.Gemma4UnifiedConfig(text_config=TEXT_CONFIG | {"global_head_dim": 16})
        pipeline = diffusers.LTX2Pipeline(
            transformer=build_transformer(size),
            vae=build_vae(),
            text_encoder=transformers.Gemma4UnifiedForConditionalGeneration(text_config).eval(),
            tokenizer=build_tokenizer(),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
            duration_head=LTX2DurationHead(size.width, size.width // 2, pooler_hidden_dim=8, mlp_hidden_dim=8),
            connectors=build_connectors(size),
            audio_vae=build_audio_vae(),
            vocoder=build_vocoder(),
        )
        pipeline.save_pretrained(folder)
        build_upsampler().save_pretrained(folder / "latent_upsampler")
        build_diffusion_decoder().save_pretrained(folder / "diffusion_decoder")
    return folder


def build_transformer(size: Size, **changes: object) -> Any:
    settings = {
        "in_channels": LATENT_CHANNELS,
        "out_channels": LATENT_CHANNELS,
        "num_attention_heads": size.heads,
        "attention_head_dim": size.head_dim,
        "cross_attention_dim": size.width,
        "num_layers": size.layers,
        "caption_channels": _TEXT_WIDTH,
        "audio_in_channels": 8,
        "audio_out_channels": 8,
        "audio_num_attention_heads": size.heads,
        "audio_attention_head_dim": size.head_dim // 2,
        "audio_cross_attention_dim": size.width // 2,
        "rope_type": "split",
    }
    return unsettle(diffusers.LTX2VideoTransformer3DModel(**settings | _SINCE_2_0 | changes))


def build_vae() -> Any:
    vae = diffusers.AutoencoderKLLTX2Video(
        **VAE_CONFIG,
        decoder_block_out_channels=(16, 32, 32, 64),
        decoder_layers_per_block=(1,) * 5,
        decoder_spatio_temporal_scaling=(True,) * 4,
        decoder_inject_noise=(False,) * 5,
        upsample_type=("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
        upsample_residual=(False,) * 4,
        upsample_factor=(2, 2, 1, 2),
        decoder_spatial_padding_mode="zeros",
    )
    return unsettle(vae)


def build_diffusion_decoder(**changes: object) -> Any:
    """With windows of 3, so it needs a latent of at least 3 x 3 cells."""
    settings = {
        "latent_channels": LATENT_CHANNELS,
        "decoder_head_dim": 16,
        "decoder_stage_channels": (64, 32, 16, 16, 16),
        "decoder_stage_depths": (1,) * 5,
        "decoder_stage_kernels": ((3, 3, 3),) * 4,
        "decoder_upsample_channel_reductions": (2, 2, 1, 1),
        "decoder_stage5_kernel": (3, 3, 3),
        "decoder_t_emb_dim": 16,
        "decoder_model_output_type": "x0",
        "decoder_num_inference_steps": 1,
    }
    return unsettle(diffusers.LTX2VideoDiffusionDecoderModel(**settings | changes))


def build_upsampler() -> Any:
    return diffusers.LTX2LatentUpsamplerModel(LATENT_CHANNELS, mid_channels=32, num_blocks_per_stage=1)


def build_audio_vae() -> Any:
    sizes = {"base_channels": 8, "ch_mult": (1, 1, 1), "num_res_blocks": 1, "latent_channels": 2, "mel_bins": 16}
    return unsettle(diffusers.AutoencoderKLLTX2Audio(**sizes))


def build_tokenizer() -> Any:
    """One token for each byte."""
    symbols = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def build_connectors(size: Size) -> Any:
    settings: dict[str, object] = {"caption_channels": _TEXT_WIDTH, "text_proj_in_factor": _TEXT_LAYERS + 1}
    settings |= {"per_modality_projections": True, "proj_bias": True, "rope_type": "split"}
    for modality, width in (("video", size.width), ("audio", size.width // 2)):
        settings |= {
            f"{modality}_hidden_dim": width,
            f"{modality}_gated_attn": True,
            f"{modality}_connector_num_attention_heads": size.heads,
            f"{modality}_connector_attention_head_dim": width // size.heads,
            f"{modality}_connector_num_layers": 1,
            f"{modality}_connector_num_learnable_registers": 8,
        }
    return unsettle(diffusers.LTX2TextConnectors(**settings))


def build_vocoder() -> Any:
    # The factors make one mel frame last 10 ms, as the audio VAE's do, so the sound is as long as the picture.
    stages = vocoder_stage([16, 10]) | {f"bwe_{name}": value for name, value in vocoder_stage([16, 15]).items()}
    vocoder_class = class_named("LTX2VocoderWithBWE")
    return unsettle(vocoder_class(**stages, filter_length=128, window_length=128, num_mel_channels=16))


def vocoder_stage(factors: list[int]) -> dict[str, Any]:
    sizes = {"in_channels": 32, "hidden_channels": 16, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
    return sizes | {"upsample_factors": factors, "upsample_kernel_sizes": factors}


def unsettle(module: M) -> M:
    """Move constant tensors (norm scales, zeroed tables, latent statistics), so that ignoring one shows."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            has_values = tensor.is_floating_point() and tensor.numel() > 1 and not tensor.is_meta
            if has_values and tensor.min() == tensor.max():
                tensor.add_(0.1 * torch.randn_like(tensor))
    return module.eval()
