"""Tiny Wan files, and single calls of their networks, stock against launched. Runs inside ComfyUI."""

import functools
import types
from pathlib import Path

import comfy.clip_vision
import comfy.sd
import folder_paths
import torch
from comfy.ldm.wan import ar_model, model, model_animate, model_wandancer, vae2_2
from comfy.ldm.wan import model as wan
from safetensors.torch import load_file, save_file
from stock.calls import change_texts, run
from stock.narrow_vae import narrow

from splitreel.benchmarks import ltx_files, wan_files
from splitreel.comfyui.caller import read_ahead
from splitreel.comfyui.caller.fallback import Fallback, notices_of
from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.comfyui.caller.vae_proxy import launch_vae
from splitreel.comfyui.family import randomise
from splitreel.comfyui.shared import installation
from splitreel.parallel.hooks import replaced
from splitreel.parallel.weights.checkpoint import read_header
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.model_handle import ModelHandle
from support.in_server import difference

IMAGE = {"model_type": "i2v", "in_dim": 36}
MODELS = {
    "t2v": {},
    "i2v": IMAGE,
    "flf": IMAGE | {"flf_pos_embed_token_number": 6},
    "vace": {"kind": model.VaceWanModel, "num_layers": 4, "vace_layers": 2, "vace_in_dim": 96},
    "high": {"in_dim": 36},
    "low": {"in_dim": 36, "seed": 1},
    "5b": {"in_dim": 48, "out_dim": 48},
    "control": {"in_dim_ref_conv": 16},
    "camera": {"kind": model.CameraWanModel, "in_dim": 32},
    "scail": {"kind": model.SCAILWanModel, "in_dim": 20},
    "s2v": {"kind": model.WanModel_S2V},
    "humo": {"kind": model.HumoWanModel},
    "animate": {"kind": model_animate.AnimateWanModel, "in_dim": 36, "num_layers": 5},
    "dancer": {"kind": model_wandancer.WanDancerModel, "in_dim": 36},
    "causal": {"kind": ar_model.CausalWanModel},
}


def path_of(name, folder="diffusion_models"):
    return Path(folder_paths.models_dir, folder, f"wan-{name}.safetensors")


@functools.cache
def write_files(*names):
    for name in names or ("t2v", "i2v", "flf", "vace", "high", "low", "5b"):
        wan_files.write_transformer(path_of(name), **MODELS[name])
    if names:
        return
    narrow()
    wan_files.write_vae(path_of("2.1", "vae"))
    wan_files.write_vae(path_of("2.2", "vae"), vae2_2.WanVAE(**wan_files.VAE_SHAPE | {"z_dim": 48}))
    weights, generator = load_file(path_of("t2v")), torch.Generator().manual_seed(1)
    linear = [key[:-7] for key, weight in weights.items() if key.startswith("blocks") and weight.ndim == 2]
    lora, scaled = {}, weights | {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    for layer in linear:
        weight = weights[f"{layer}.weight"].float()
        lora[f"diffusion_model.{layer}.lora_up.weight"] = torch.randn(len(weight), 2, generator=generator) * 0.1
        lora[f"diffusion_model.{layer}.lora_down.weight"] = torch.randn(2, weight.shape[1], generator=generator) * 0.1
        scale = scaled[f"{layer}.scale_weight"] = weight.abs().max() / 400
        scaled[f"{layer}.weight"] = (weight / scale).to(torch.float8_e4m3fn)
    lora["diffusion_model.blocks.0.modulation.diff"] = torch.full((1, 6, 160), 0.1)
    ltx_files.save(path_of("lora", "loras"), lora, {})
    save_file(scaled, path_of("fp8"), read_header(path_of("t2v")).metadata)


def narrow_workers(devices):
    ModelHandle(ParallelConfig(devices), "tests.stock.narrow_vae:NarrowVae", None).call(
        "install", {"comfyui": installation.describe()}
    )


def image_features():
    output = comfy.clip_vision.Output()
    output["penultimate_hidden_states"] = torch.randn(1, 3, 1280, generator=torch.Generator().manual_seed(0))
    return output


def make_call(name, batch=2):
    """Three frames of 5 x 7 tokens, from a latent that the network pads."""
    torch.manual_seed(0)
    size, channels = (3, 9, 14), MODELS.get(name, {}).get("in_dim", 16)
    even, noise = (3, 10, 14), functools.partial(torch.randn, batch)
    timestep = torch.tensor([900.0, 600.0])[:batch]
    more = {
        "i2v": {"clip_fea": noise(3, 1280)},
        "vace": {"vace_context": noise(2, 96, *even), "vace_strength": [1.0, 0.5]},
        "5b": {"timestep": timestep[:, None] * torch.tensor([0, 0.5, 1])},
        "control": {"reference_latent": noise(16, 10, 14), "context_latents": [noise(16, 1, 4, 6)]},
        "t2v": {"time_dim_concat": noise(16, 1, 9, 14)},
        "camera": {"camera_conditions": noise(24, 3, 80, 112), "clip_fea": noise(3, 1280)},
        "scail": {"pose_latents": noise(20, 3, 4, 6), "reference_latent": noise(20, 1, 9, 14)},
        "s2v": {"audio_embed": noise(25, 1024, 12), "reference_latent": noise(16, 1, 10, 14)},
        "humo": {"audio_embed": noise(3, 8, 5, 1280)},
        "animate": {"pose_latents": noise(16, 2, 10, 14), "face_pixel_values": noise(3, 1, 512, 512)},
        "dancer": {"x": noise(36, 3, 8, 8), "audio_embed": noise(9, 35), "clip_fea": noise(3, 1280), "fps": 7.5},
    }.get(name, {})
    call = {"x": noise(channels, *size), "timestep": timestep, "context": noise(7, 48), "control": None}
    return call | more | {"transformer_options": {"sigmas": timestep / 1000}}


def load(name, dtype=None):
    if name in MODELS and not path_of(name).exists():
        write_files(name)
    return comfy.sd.load_diffusion_model(str(path_of(name)), {"dtype": getattr(torch, dtype)} if dtype else {})


def compare(name, parallel_config, dtype=None, batch=2):
    """The error of a call, its layout, and the collectives of the first rank."""
    stock = load(name, dtype)
    launched = launch_model(stock, ParallelConfig(**parallel_config))
    error = difference(run(launched, make_call(name, batch)), run(stock, make_call(name, batch)))
    run(launched, make_call(name, batch))  # with nothing left to check or to plan
    handle = launched.dispatcher.handle
    return error | {"layout": handle.executor.notes["layout"], "collectives": handle.costs[0]["collectives"]}


def with_other_texts(name, parallel_config):
    return change_texts(load(name), make_call(name), "diffusion_model.blocks.0.cross_attn.v.bias", parallel_config)


def compare_unsplit(name):
    stock = load(name)
    launched = launch_model(stock, ParallelConfig("cpu:2", layout="ulysses"), Fallback("unsplit", "mine"))
    error = difference(run(launched, make_call(name, 1)), run(stock, make_call(name, 1)))
    return error | {"notice": " ".join(notices_of("mine"))}


def with_own_attention():
    """ComfyUI's causal Wan, which no file here is detected as."""
    stock = load("t2v")
    stock.model.diffusion_model = randomise(wan_files.empty_transformer(**MODELS["causal"]))
    try:
        launch_model(stock, ParallelConfig("cpu:2"), Fallback("error"))
    except ValueError as error:
        return str(error)


def compare_decodes(name, parallel_config, size, tiles=None):
    stock = ltx_files.load_vae(path_of(name, "vae"))
    launched = launch_vae(stock, ParallelConfig(**parallel_config))
    latent = torch.randn(size[0], stock.latent_channels, *size[1:], generator=torch.Generator().manual_seed(0))
    videos = [vae.decode_tiled(latent, **tiles) if tiles else vae.decode(latent) for vae in (launched, stock)]
    return difference(*videos) | {"how": launched.handle.executor.notes["decode"]}


def patched(a, how):
    """Code that no table knows, and that depends on where a token is."""
    a = a.clone()

    def by_position(x):
        return x + x.roll(1, 1) * torch.linspace(0, 1, x.shape[1])[:, None]

    def around_block(arguments, extras):
        return {"img": by_position(extras["original_block"](arguments)["img"])}

    if how == "block":
        a.set_model_patch_replace(around_block, "dit", "double_block", 0)
    elif how == "option":
        a.set_model_patch(lambda arguments: by_position(arguments["x"]), "attn2_patch")
    else:
        key = f"diffusion_model.blocks.1.{how}.forward"
        forward = a.get_model_object(key)
        a.add_object_patch(key, lambda *args, **kwargs: by_position(forward(*args, **kwargs)))
    return a


_read = []


def files_read_ahead():
    """Since the last call."""
    if not hasattr(read_ahead._read, "__wrapped__"):
        read = read_ahead._read
        read_ahead._read = functools.wraps(read)(lambda files, room: (_read.extend(files), read(files, room)))
    names, _read[:] = [file.name for file in _read], []
    return names


def with_step_cache(a):
    """For the length of each call, its own `forward_orig`, which calls the blocks on every other call only."""
    model, network = a.clone(), a.get_model_object("diffusion_model")

    def cached(self, x, t, context, freqs=None, **_):
        x = self.patch_embedding(x)
        grid, x = x.shape[2:], x.flatten(2).transpose(1, 2)
        e = self.time_embedding(wan.sinusoidal_embedding_1d(self.freq_dim, t))
        if (residual := vars(self).pop("their_residual", None)) is None:
            output, context, by_block = x, self.text_embedding(context), self.time_projection(e).unflatten(1, (6, -1))
            for block in self.blocks:
                output = block(output, e=by_block, freqs=freqs, context=context)
            residual = self.their_residual = output - x.flip(1)
        return self.unpatchify(self.head(x + residual, e), grid)

    def wrapper(apply_model, call):
        with replaced(network, "forward_orig", types.MethodType(cached, network)):
            return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)
    return model
