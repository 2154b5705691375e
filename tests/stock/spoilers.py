"""What other node packs and ComfyUI's updates do to a MODEL. Runs inside ComfyUI."""

import comfy.model_base
import comfy.model_patcher
import comfy.supported_models
import torch
from comfy.ldm.modules import attention

from support.in_server import load_model


def their_function(*args, **kwargs):
    raise AssertionError("it was never meant to run")


def spoil(a, how):
    model = a.clone()
    if how == "block_patch":
        model.set_model_patch_replace(their_function, "dit", "double_block", 0)
    elif how == "attention_override":
        model.model_options["transformer_options"]["optimized_attention_override"] = their_function
    elif how == "object_patch":
        model.add_object_patch("diffusion_model.proj_out.forward", their_function)
    elif how == "weight_function":
        model.add_patches({"diffusion_model.proj_out.weight": (torch.zeros(1),)})
        model.patches["diffusion_model.proj_out.weight"][0] = (1.0, (torch.zeros(1),), 1.0, None, their_function)
    elif how == "no_loader":
        model = load_model("2.0")
        model.cached_patcher_init = None
    elif how == "foreign_loader":
        model = load_model("2.0")
        model.cached_patcher_init = (their_function, ("model.gguf",))
    elif how == "changed_patcher":
        del model.cached_patcher_init
    elif how == "forward_hook":
        model = load_model("2.5")
        model.model.diffusion_model.proj_out.register_forward_hook(their_function)
    elif how == "layer_attention":
        model = load_model("2.5")
        # A submodule. ComfyUI has its class only in later versions than the tested one.
        choice = getattr(attention, "ComfyAttention", torch.nn.Module)()
        choice.function = attention.attention_basic
        model.model.diffusion_model.transformer_blocks[1].attn1.comfy_attention = choice
    elif how == "not_ltx":
        config = comfy.supported_models.SD15({"disable_unet_model_creation": True})
        model = comfy.model_patcher.ModelPatcher(comfy.model_base.BaseModel(config), "cpu", "cpu")
    return model
