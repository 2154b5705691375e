"""Sound from audio latents: the Stable Audio Open decoder, then resampling to the clip's true length."""

import re
import warnings
from pathlib import Path

import torch
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDecoder
from scipy import signal
from torch import Tensor, nn

from ...parallel.weights.checkpoint import assign_weights, map_safetensors, read_json

SAMPLE_RATE = 44100
_PREFIX = "pretransform.model.decoder."
_BLOCK = ("snake1", "conv_t1", "res_unit1", "res_unit2", "res_unit3")
_UNIT = ("snake1", "conv1", "snake2", "conv2")


def load_audio_decoder(folder: Path) -> nn.Module:
    """The decoder in `stable-audio-open-1.0/`, checked: [1, 64, L] to [1, 2, 2048 L]."""
    config_path, path = folder / "model_config.json", folder / "model.safetensors"
    try:
        config = read_json(config_path)["model"]["pretransform"]["config"]["decoder"]["config"]
        sizes = config["channels"], config["latent_dim"], config["out_channels"]
        strides, multiples = config["strides"][::-1], config["c_mults"]
    except KeyError as error:
        raise ValueError(f"{config_path} lacks {error}. Download it again from the MAGI-2 release.") from None
    if config.get("final_tanh"):
        raise ValueError(f"{config_path} sets final_tanh, which MAGI-2's audio decoder lacks. Use the released file.")
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weight_norm", FutureWarning)  # diffusers' to act on, not the user's
        decoder = OobleckDecoder(*sizes, strides, multiples)
    tensors = {
        _rename(name.removeprefix(_PREFIX), len(strides)): (
            tensor.view(1, -1, 1) if name.endswith(("alpha", "beta")) else tensor
        )
        for name, tensor in map_safetensors(path).items()
        if name.startswith(_PREFIX)
    }
    return assign_weights(decoder, tensors, path)


def _rename(name: str, num_blocks: int) -> str:
    """Stable Audio numbers the layers of nested sequences; diffusers names them."""
    top = ("conv1", *(f"block.{index}" for index in range(num_blocks)), "snake1", "conv2")
    for level in (top, _BLOCK, _UNIT):
        if (found := re.search(r"layers\.(\d+)", name)) and int(found[1]) < len(level):
            name = name.replace(found[0], level[int(found[1])], 1)
    return name


def resample(waveform: Tensor) -> Tensor:
    """[channels, n] at the 51.2 kHz that 25 latent frames a second really give, to 44.1 kHz."""
    return torch.from_numpy(signal.resample(waveform.numpy(), waveform.shape[-1] * 441 // 512, axis=-1)).float()
