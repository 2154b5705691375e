"""Tiny MiniMax H3 files, and calls of their networks, stock against launched. Runs inside ComfyUI."""

import functools
import json
from pathlib import Path

import comfy.nested_tensor
import comfy.sample
import comfy.samplers
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.ldm.minimax.model import PackedLayout
from comfy.ldm.modules import attention
from comfy.quant_ops import QuantizedTensor
from safetensors.torch import load_file, save_file
from stock.calls import run

from splitreel.benchmarks import h3_files
from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.workers.caller.config import ParallelConfig
from support.in_server import difference

MODELS = {"full": {}, "curves": h3_files.CURVES}
KINDS = ("text", "keyframes", "references", "masks", "raw text", "resized")


def path_of(name, folder="diffusion_models"):
    return Path(folder_paths.models_dir, folder, f"h3-{name}.safetensors")


@functools.cache
def write_files():
    """Of each kind of checkpoint: the plain file, quantised twins and a LoRA."""
    for name, changes in MODELS.items():
        h3_files.write_transformer(path_of(name), **changes)
        weights, generator, lora = load_file(path_of(name)), torch.Generator().manual_seed(1), {}
        layers = [key[:-7] for key, weight in weights.items() if "blocks." in key and weight.ndim == 2]
        for layer in layers:
            rows, columns = weights[f"{layer}.weight"].shape
            for half, shape in (("A", (4, columns)), ("B", (rows, 4))):
                lora[f"diffusion_model.{layer}.lora_{half}.weight"] = 0.1 * torch.randn(shape, generator=generator)
        save_file(lora, path_of(f"{name}-lora", "loras"))
        wide = [layer for layer in layers if weights[f"{layer}.weight"].shape[1] >= 64]
        for format in ("int8", "fp8"):
            save_file(_quantised(weights, wide, format), path_of(f"{name}-{format}"))


def _quantised(weights, layers, format):
    weights = dict(weights)
    for layer in layers:
        plain = weights[f"{layer}.weight"]
        if format == "int8":
            options = {"convrot": True, "convrot_groupsize": 64}
            packed = QuantizedTensor.from_float(plain, "TensorWiseINT8Layout", per_channel=True, **options)
        else:
            options, packed = {}, QuantizedTensor.from_float(plain, "TensorCoreFP8E4M3Layout", scale="recalculate")
        description = json.dumps({"format": {"int8": "int8_tensorwise", "fp8": "float8_e4m3fn"}[format], **options})
        weights |= packed.state_dict(f"{layer}.weight")
        weights[f"{layer}.comfy_quant"] = torch.tensor(list(description.encode()), dtype=torch.uint8)
    return weights


def load(name, dtype=None, lora=0.0):
    write_files()
    model = comfy.sd.load_diffusion_model(str(path_of(name)), {"dtype": getattr(torch, dtype)} if dtype else {})
    return with_lora(model, name, lora) if lora else model


def with_lora(model, name, strength):
    lora = comfy.utils.load_torch_file(str(path_of(f"{name.partition('-')[0]}-lora", "loras")))
    return comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]


def make_call(kind):
    """Two frames of 3 x 4 tokens, from a latent that the network pads, with 14 rows of audio and 11 of text."""
    torch.manual_seed(0)
    noise, payload = functools.partial(torch.randn, 1), {"seed": 2**63 + 5, "audio_scale": 4.0}
    call = {"x": [noise(24, 2, 5, 8), noise(32, 2, 7)], "timestep": torch.tensor([700.0]), "control": None}
    call["context"] = noise(11, 48 if kind == "raw text" else 64)
    if kind == "keyframes":
        given = payload["keyframes"] = [{"resolved_frame_index": at, "latent": noise(24, 1, 6, 8)} for at in (0, 4)]
        given[1]["audio_latent"] = noise(32, 2, 2)
    if kind == "references":
        size = {"latent_h": 4, "latent_w": 6}
        given = payload["refs"] = [
            {"kind": "image", **size, "latent": noise(24, 1, 4, 6)},
            {"kind": "video_audio", **size, "latent_t": 2, "ref_audio_t": 3, "latent": noise(24, 2, 4, 6)},
        ]
        given[1]["audio_latent"] = noise(32, 2, 3)
    if kind in ("keyframes", "references"):
        payload["cond_video_latents"] = [each["latent"] for each in given]
        payload["cond_audio_latents"] = [given[1]["audio_latent"]]
        payload["text_token_tags"] = torch.tensor([1, 1, 0, 0, 0, 1, 0, 0, 1, 1, 1])
    if kind == "masks":
        call["denoise_mask"] = torch.randint(0, 5, (1, 1, 2, 5, 8)) / 8
        call["audio_denoise_mask"] = torch.randint(0, 3, (1, 1, 2, 7)) / 2
    frames = 7 if kind == "resized" else 2
    payload["layout"] = PackedLayout(11, frames, 6, 8, 7, payload.get("keyframes"), payload.get("refs"))
    return call | {"minimax_payload": payload, "transformer_options": {}}


def compare(name, parallel_config, kinds=KINDS, **options):
    """The largest errors over all kinds of call, the last one's layout, and the collectives of the first rank."""
    stock = load(name, **options)
    launched = launch_model(stock, ParallelConfig(**parallel_config))
    wanted = [run(stock, make_call(kind)) for kind in kinds]
    error = difference([run(launched, make_call(kind)) for kind in kinds], wanted)
    run(launched, make_call(kinds[-1]))  # with nothing left to check or to plan
    handle = launched.dispatcher.handle
    assert not launched.dispatcher.is_unsplit
    return error | {"layout": handle.executor.notes["layout"], "collectives": handle.costs[0]["collectives"]}


def conditioning(seed=0):
    return [[torch.randn(1, 11, 48, generator=torch.Generator().manual_seed(seed)), {}]]


def sample(model, sampler="res_multistep", steps=5):
    torch.manual_seed(0)
    noise = comfy.nested_tensor.NestedTensor((torch.randn(1, 24, 2, 6, 8), torch.randn(1, 32, 2, 7)))
    sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
    arguments = comfy.samplers.sampler_object(sampler), sigmas, conditioning(), conditioning(), noise * 0
    return comfy.sample.sample_custom(model, noise, 1.0, *arguments, disable_pbar=True, seed=0)


def adaln_readings(parallel_config, sampler):
    """With a LoRA, then a stronger one: the largest error, and each call's uploads by rank, in AdaLN layers."""
    stock = load("full")
    launched, errors, uploads = launch_model(stock, ParallelConfig(**parallel_config)), [], []
    layer = sum(weight.nbytes for weight in stock.model.diffusion_model.blocks[0].adaln_proj.parameters())

    def note(call):
        uploads.append([cost["uploaded_bytes"] / layer for cost in launched.dispatcher.handle.costs])
        return call["denoised"]

    launched.set_model_sampler_post_cfg_function(note, disable_cfg1_optimization=False)
    for strength in (0.5, 1.0):
        ours = sample(with_lora(launched, "full", strength), sampler)
        errors.append(difference(ours, sample(with_lora(stock, "full", strength), sampler))["absolute"])
    return max(errors), uploads


def with_backend(a, name):
    """As ComfyUI's Model Attention Backend node does."""
    a = a.clone()
    a.set_model_optimized_attention(attention.get_attention_function(name))
    return a


def patched(a, how):
    """Code that no table knows, and that depends on where a row is."""
    a = a.clone()

    def by_position(x):
        return x + x.roll(1, 0) * torch.linspace(0, 1, len(x))[:, None]

    def around_block(arguments, extras):
        if how == "timesteps":
            arguments = arguments | {"t_emb": 0.5 * arguments["t_emb"]}
        return {"img": by_position(extras["original_block"](arguments)["img"])}

    def every_other_key(attend, q, k, v, *args, **kwargs):
        return attend(q, k[:, :, ::2], v[:, :, ::2], *args, **kwargs)

    if how in ("block", "timesteps"):
        a.set_model_patch_replace(around_block, "dit", "double_block", 0)
    elif how == "override":
        a.model_options["transformer_options"]["optimized_attention_override"] = every_other_key
    else:
        key = f"diffusion_model.blocks.1.{how}.forward"
        forward = a.get_model_object(key)
        a.add_object_patch(key, lambda *args, **kwargs: by_position(forward(*args, **kwargs)))
    return a


def write_gguf(name):
    """The blocks' wide matrices in Q8_0. The tested ComfyUI-GGUF is older than H3, so the file names another model."""
    import gguf

    write_files()
    writer, kinds = gguf.GGUFWriter(path_of(name).with_suffix(".gguf"), "wan"), gguf.GGMLQuantizationType
    writer.add_string("config", "{}")
    for key, weight in load_file(path_of(name)).items():
        kind = kinds.Q8_0 if "blocks." in key and weight.ndim == 2 and weight.shape[1] >= 64 else kinds.F32
        writer.add_tensor(key, gguf.quants.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
