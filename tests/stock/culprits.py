"""A loader and files that the tests of notices need. Runs inside ComfyUI."""

from pathlib import Path

import folder_paths
import nodes
import torch
from comfy.model_patcher import get_key_weight
from safetensors.torch import save_file
from stock.spoilers import spoil

from support.in_server import load_model


class TestOddLoader:
    """Gives what `spoil` makes of a model, as a pack's loader would."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"how": ("STRING",)}}

    def run(self, how):
        return (spoil(load_model("2.5"), how),)


def first(a, b):
    """`a`, once `b` has been made."""
    return a


def merge_one_weight(a, b):
    """As ComfyUI's merge nodes do for every weight. Those of 0.33 fail on the scales of a quantised model."""
    key, merged = "diffusion_model.transformer_blocks.0.attn1.to_q.weight", a.clone()
    weight, _, convert = get_key_weight(b.model, key)
    merged.add_patches({key: [(weight, convert)]}, 0.5, 0.5)
    return merged


def prepare():
    nodes.NODE_CLASS_MAPPINGS["TestOddLoader"] = TestOddLoader
    rows, columns = load_model("2.5").model.diffusion_model.patchify_proj.weight.shape
    control_lora = {
        "lora_up.weight": torch.ones(rows, 2),
        "lora_down.weight": torch.ones(2, 2 * columns),
        "reshape_weight": torch.tensor([rows, 2 * columns]),
    }
    path = Path(folder_paths.models_dir, "loras", "widening.safetensors")
    save_file({f"diffusion_model.patchify_proj.{key}": value for key, value in control_lora.items()}, path)
