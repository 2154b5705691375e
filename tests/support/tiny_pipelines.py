"""Tiny pipelines of every LTX family. The earlier ones are written as changes to the shipped tiny LTX-2.5."""

import diffusers
import torch
import transformers

from splitreel.models.diffusers_ltx import tiny
from splitreel.models.diffusers_ltx.folder import class_named
from splitreel.models.diffusers_ltx.tiny import LATENT_CHANNELS, Size, unsettle

FAMILIES = ("ltx-video", "ltx-2.0", "ltx-2.3", "ltx-2.5")
_AS_2_3 = {"ff_bias": True, "use_keyframes_abs_pos_embedding": False}


def save_pipeline(folder, family, size=None, *, decoder_steps=1):
    """The same arguments give the same files."""
    size = size or Size()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if family == "ltx-2.5":
            tiny.save_pipeline(folder, size)
            build_diffusion_decoder(decoder_steps).save_pretrained(folder / "diffusion_decoder")
        else:
            _build_pipeline(family, size).save_pretrained(folder)
        if family in ("ltx-2.0", "ltx-2.3"):
            tiny.build_upsampler().save_pretrained(folder / "latent_upsampler")
    return folder


def build_transformer(family, size=None, **config):
    size = size or Size()
    if family != "ltx-video":
        changes = {"ltx-2.0": tiny.AS_LTX_2_0, "ltx-2.3": _AS_2_3, "ltx-2.5": {}}[family]
        return tiny.build_transformer(size, **changes | config)
    settings = {
        "in_channels": LATENT_CHANNELS,
        "out_channels": LATENT_CHANNELS,
        "num_attention_heads": size.heads,
        "attention_head_dim": size.head_dim,
        "cross_attention_dim": size.width,
        "num_layers": size.layers,
        "caption_channels": tiny.TEXT_CONFIG["hidden_size"],
    }
    return unsettle(diffusers.LTXVideoTransformer3DModel(**settings | config))


def build_vae(family):
    if family == "ltx-video":
        return unsettle(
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
    if family == "ltx-2.0":
        decoder = {"decoder_block_out_channels": (16, 32, 64), "decoder_layers_per_block": (1,) * 4}
        return unsettle(diffusers.AutoencoderKLLTX2Video(**tiny.VAE_CONFIG, **decoder))
    return tiny.build_vae()


def build_diffusion_decoder(steps=1):
    changes = {"decoder_model_output_type": "v", "decoder_num_inference_steps": steps} if steps > 1 else {}
    return tiny.build_diffusion_decoder(**changes)


def _build_pipeline(family, size):
    parts = {
        "transformer": build_transformer(family, size),
        "vae": build_vae(family),
        "text_encoder": _t5() if family == "ltx-video" else _gemma_3(),
        "tokenizer": tiny.build_tokenizer(),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, base_image_seq_len=1024, shift_terminal=0.1
        ),
    }
    if family == "ltx-video":
        return diffusers.LTXPipeline(**parts)
    if family == "ltx-2.0":
        vocoder = class_named("LTX2Vocoder")(**tiny.vocoder_stage([16, 15])).eval()
        parts |= {"connectors": _connectors_2_0(size), "vocoder": vocoder}
    else:
        parts |= {"connectors": tiny.build_connectors(size), "vocoder": tiny.build_vocoder()}
    return diffusers.LTX2Pipeline(**parts, audio_vae=tiny.build_audio_vae())


def _t5():
    text = tiny.TEXT_CONFIG
    sizes = {"vocab_size": text["vocab_size"], "d_model": text["hidden_size"], "num_layers": text["num_hidden_layers"]}
    return transformers.T5EncoderModel(transformers.T5Config(**sizes, d_kv=8, d_ff=32, num_heads=2)).eval()


def _gemma_3():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=dict(tiny.TEXT_CONFIG), vision_config=vision, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def _connectors_2_0(size):
    width = tiny.TEXT_CONFIG["hidden_size"]
    settings = {"caption_channels": width, "text_proj_in_factor": tiny.TEXT_CONFIG["num_hidden_layers"] + 1}
    for modality in ("video", "audio"):
        settings |= {
            f"{modality}_connector_num_attention_heads": size.heads,
            f"{modality}_connector_attention_head_dim": width // size.heads,
            f"{modality}_connector_num_layers": 1,
            f"{modality}_connector_num_learnable_registers": 8,
        }
    return unsettle(diffusers.LTX2TextConnectors(**settings))
