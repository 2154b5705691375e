"""The tiny files in the test server's models folder."""

FILES = {
    "video": "checkpoints/tiny-ltx-video-0.9.5.safetensors",
    "2.0": "checkpoints/tiny-ltx-2.0.safetensors",
    "2.3": "checkpoints/tiny-ltx-2.3.safetensors",
    "2.3-fp8": "checkpoints/tiny-ltx-2.3-fp8.safetensors",
    "2.5": "diffusion_models/tiny-ltx-2.5-transformer.safetensors",
    "2.5-other": "diffusion_models/tiny-ltx-2.5-other.safetensors",
    "2.5-int8": "diffusion_models/tiny-ltx-2.5-transformer-int8.safetensors",
    "2.5-deep": "diffusion_models/tiny-ltx-2.5-deep.safetensors",
    "2.5-deep-int8": "diffusion_models/tiny-ltx-2.5-deep-int8.safetensors",
    "2.5-video-vae": "vae/tiny-ltx-2.5-video-vae.safetensors",
    "2.5-audio-vae": "vae/tiny-ltx-2.5-audio-vae.safetensors",
    "lora": "loras/tiny-ltx-2.5-lora.safetensors",
    "upscaler": "latent_upscale_models/tiny-ltx-upscaler.safetensors",
}


def file_name(key):
    """As a loader's dropdown lists it."""
    return FILES[key].partition("/")[2]
