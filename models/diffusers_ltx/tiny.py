"""Tiny LTX pipelines with random weights, built with no download.

They have the released pipelines' classes, block types and compression ratios, so they take every code path that the
real ones do. They make only noise.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2DurationHead, LTX2Vocoder, LTX2VocoderWithBWE
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("ltx-video", "ltx-2.0", "ltx-2.3", "ltx-2.5")
LATENT_CHANNELS = 16

_TEXT_LAYERS = 2
_TEXT_WIDTH = 32
_SPECIAL_TOKENS = ("<pad>", "<eos>")
_VOCABULARY = len(_SPECIAL_TOKENS) + 256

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


def save_pipeline(folder: Path, family: str, size: Size | None = None, *, decoder_steps: int = 1) -> Path:
    """Write a pipeline in the released folders' layout. The same arguments give the same files."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        build_pipeline(family, size).save_pretrained(folder)
        if family != "ltx-video":
            upsampler = diffusers.LTX2LatentUpsamplerModel(LATENT_CHANNELS, mid_channels=32, num_blocks_per_stage=1)
            upsampler.save_pretrained(folder / "latent_upsampler")
        if family == "ltx-2.5":
            build_diffusion_decoder(decoder_steps).save_pretrained(folder / "diffusion_decoder")
    return folder


def build_pipeline(family: str, size: Size | None = None) -> Any:
    """A text-to-video pipeline of one of `FAMILIES`. Every builder here draws from torch's global generator."""
    size = size or Size()
    parts = {
        "transformer": build_transformer(family, size),
        "vae": build_vae(family),
        "text_encoder": _text_encoder(family),
        "tokenizer": _tokenizer(),
        "scheduler": _scheduler(family),
    }
    if family == "ltx-video":
        return diffusers.LTXPipeline(**parts)
    if family == "ltx-2.5":
        parts["duration_head"] = LTX2DurationHead(size.width, size.width // 2, pooler_hidden_dim=8, mlp_hidden_dim=8)
    audio_vae = diffusers.AutoencoderKLLTX2Audio(
        base_channels=8, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=16
    )
    return diffusers.LTX2Pipeline(
        **parts, connectors=_connectors(family, size), audio_vae=_unsettle(audio_vae), vocoder=_vocoder(family)
    )


def build_transformer(family: str, size: Size | None = None, **config: Any) -> Any:
    """The family's transformer; `config` overrides single settings."""
    if family not in FAMILIES:
        raise ValueError(f"Unknown family {family!r}. Choose from {', '.join(FAMILIES)}.")
    size = size or Size()
    settings: dict[str, Any] = {
        "in_channels": LATENT_CHANNELS,
        "out_channels": LATENT_CHANNELS,
        "num_attention_heads": size.heads,
        "attention_head_dim": size.head_dim,
        "cross_attention_dim": size.width,
        "num_layers": size.layers,
        "caption_channels": _TEXT_WIDTH,
    }
    if family == "ltx-video":
        return _unsettle(diffusers.LTXVideoTransformer3DModel(**settings | config))
    settings |= {
        "audio_in_channels": 8,
        "audio_out_channels": 8,
        "audio_num_attention_heads": size.heads,
        "audio_attention_head_dim": size.head_dim // 2,
        "audio_cross_attention_dim": size.width // 2,
    }
    if family != "ltx-2.0":
        switches = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
        settings |= dict.fromkeys(switches, True) | {"rope_type": "split", "use_prompt_embeddings": False}
    if family == "ltx-2.5":
        settings |= {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
    return _unsettle(diffusers.LTX2VideoTransformer3DModel(**settings | config))


def build_vae(family: str) -> Any:
    """The family's convolutional VAE: 32 times in space, 8 in time."""
    if family == "ltx-video":
        return _unsettle(
            diffusers.AutoencoderKLLTXVideo(
                latent_channels=LATENT_CHANNELS,
                block_out_channels=(8, 8, 8, 8),
                layers_per_block=(1,) * 5,
                decoder_block_out_channels=(16, 32, 64),
                decoder_layers_per_block=(1,) * 4,
                decoder_spatio_temporal_scaling=(True,) * 3,
                decoder_inject_noise=(False,) * 4,
                upsample_residual=(True,) * 3,
                upsample_factor=(2,) * 3,
                timestep_conditioning=True,
            )
        )
    decoder: dict[str, Any] = {"decoder_block_out_channels": (16, 32, 64), "decoder_layers_per_block": (1,) * 4}
    if family != "ltx-2.0":
        decoder = {
            "decoder_block_out_channels": (16, 32, 32, 64),
            "decoder_layers_per_block": (1,) * 5,
            "decoder_spatio_temporal_scaling": (True,) * 4,
            "decoder_inject_noise": (False,) * 5,
            "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
            "upsample_residual": (False,) * 4,
            "upsample_factor": (2, 2, 1, 2),
            "decoder_spatial_padding_mode": "zeros",
        }
    return _unsettle(
        diffusers.AutoencoderKLLTX2Video(
            latent_channels=LATENT_CHANNELS,
            block_out_channels=(16, 16, 32, 32),
            layers_per_block=(1,) * 5,
            decoder_causal=False,
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
            **decoder,
        )
    )


def build_diffusion_decoder(steps: int = 1) -> Any:
    """LTX-2.5's diffusion decoder with windows of 3, so it needs a latent of at least 3 x 3 cells."""
    return _unsettle(
        diffusers.LTX2VideoDiffusionDecoderModel(
            latent_channels=LATENT_CHANNELS,
            decoder_head_dim=16,
            decoder_stage_channels=(64, 32, 16, 16, 16),
            decoder_stage_depths=(1,) * 5,
            decoder_stage_kernels=((3, 3, 3),) * 4,
            decoder_upsample_channel_reductions=(2, 2, 1, 1),
            decoder_stage5_kernel=(3, 3, 3),
            decoder_t_emb_dim=16,
            decoder_model_output_type="x0" if steps == 1 else "v",
            decoder_num_inference_steps=steps,
        )
    )


def _unsettle(module: M) -> M:
    """Move constant tensors (norm scales, zeroed tables, latent statistics), so that ignoring one shows."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point() and tensor.numel() > 1 and tensor.min() == tensor.max():
                tensor.add_(0.1 * torch.randn_like(tensor))
    return module.eval()


def _tokenizer() -> Any:
    """One token for each byte."""
    symbols = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def _text_encoder(family: str) -> Any:
    if family == "ltx-video":
        config = transformers.T5Config(
            vocab_size=_VOCABULARY, d_model=_TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=_TEXT_LAYERS, num_heads=2
        )
        return transformers.T5EncoderModel(config).eval()
    text = {
        "vocab_size": _VOCABULARY,
        "hidden_size": _TEXT_WIDTH,
        "intermediate_size": 32,
        "num_hidden_layers": _TEXT_LAYERS,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }
    if family == "ltx-2.5":
        config = transformers.Gemma4UnifiedConfig(text_config=text | {"global_head_dim": 16})
        return transformers.Gemma4UnifiedForConditionalGeneration(config).eval()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def _connectors(family: str, size: Size) -> Any:
    settings: dict[str, Any] = {"caption_channels": _TEXT_WIDTH, "text_proj_in_factor": _TEXT_LAYERS + 1}
    for modality, width in (("video", size.width), ("audio", size.width // 2)):
        if family == "ltx-2.0":
            width = _TEXT_WIDTH
        else:
            settings |= {f"{modality}_hidden_dim": width, f"{modality}_gated_attn": True}
        settings |= {
            f"{modality}_connector_num_attention_heads": size.heads,
            f"{modality}_connector_attention_head_dim": width // size.heads,
            f"{modality}_connector_num_layers": 1,
            f"{modality}_connector_num_learnable_registers": 8,
        }
    if family != "ltx-2.0":
        settings |= {"per_modality_projections": True, "proj_bias": True, "rope_type": "split"}
    return _unsettle(diffusers.LTX2TextConnectors(**settings))


def _vocoder(family: str) -> Any:
    def stage(prefix: str, factors: list[int], kernels: list[int]) -> dict[str, Any]:
        sizes = {"in_channels": 32, "hidden_channels": 16, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
        sizes |= {"upsample_factors": factors, "upsample_kernel_sizes": kernels}
        return {prefix + name: value for name, value in sizes.items()}

    # The factors make one mel frame last 10 ms, as the audio VAE's do, so the sound is as long as the picture.
    if family == "ltx-2.0":
        return LTX2Vocoder(**stage("", [16, 15], [16, 15])).eval()
    stages = stage("", [16, 10], [16, 10]) | stage("bwe_", [16, 15], [16, 15])
    return _unsettle(LTX2VocoderWithBWE(**stages, filter_length=128, window_length=128, num_mel_channels=16))


def _scheduler(family: str) -> Any:
    if family == "ltx-2.5":  # released with the distilled schedule, which is used as given
        return diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, base_image_seq_len=1024, shift_terminal=0.1
    )
