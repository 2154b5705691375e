import functools

import pytest

from support import tiny_pipelines
from support.ltx_folders import write_lora


@pytest.fixture(scope="session")
def ltx_folder(tmp_path_factory):
    """ltx_folder("ltx-2.5") is a saved tiny pipeline. Tests that damage one work on a copy."""

    @functools.cache
    def folder(family, decoder_steps=1):
        return tiny_pipelines.save_pipeline(tmp_path_factory.mktemp(family), family, decoder_steps=decoder_steps)

    return folder


@pytest.fixture(scope="session")
def lora_file(tmp_path_factory):
    """It fits every tiny family, and changes the keys that a relaying ring computes again."""
    layers = {
        "diffusion_model.transformer_blocks.0.attn1.to_k": (64, 64),
        "diffusion_model.transformer_blocks.1.ff.net.2": (256, 64),
        "diffusion_model.proj_out": (64, 16),
    }
    return write_lora(tmp_path_factory.mktemp("loras") / "style.safetensors", layers)
