"""Helpers for tests on tiny LTX folders in diffusers format."""

import av
import diffusers
import torch
from safetensors.torch import save_file


def load_plain(folder, from_image=False, **options):
    """diffusers' own pipeline, in this process."""
    name = "LTX2" if (folder / "connectors").is_dir() else "LTX"
    pipe = getattr(diffusers, f"{name}{'ImageToVideo' * from_image}Pipeline").from_pretrained(folder, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def write_lora(path, layers, seed=0, rank=4):
    """A LoRA named as Lightricks' trainer names them. `layers` maps names to (inputs, outputs)."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (inputs, outputs) in layers.items():
        tensors[f"{name}.lora_A.weight"] = 0.3 * torch.randn(rank, inputs, generator=generator)
        tensors[f"{name}.lora_B.weight"] = 0.3 * torch.randn(outputs, rank, generator=generator)
    save_file(tensors, path)
    return path


def read_mp4(path):
    """Its (width, height, frames, frame rate), and its sound's length in seconds and loudest sample."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        picture = stream.width, stream.height, sum(1 for _ in container.decode(stream)), float(stream.average_rate)
        if not container.streams.audio:
            return picture, None
        container.seek(0)
        chunks = list(container.decode(audio=0))
    seconds = sum(chunk.samples for chunk in chunks) / chunks[0].sample_rate
    return picture, (seconds, max(abs(chunk.to_ndarray()).max() for chunk in chunks))
