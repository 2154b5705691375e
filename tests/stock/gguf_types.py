"""Every type of GGUF tensor in every kind of layer, ours against ComfyUI-GGUF's. Runs inside ComfyUI."""

import json
import sys
from pathlib import Path

import comfy.model_management as mm
import comfy.model_patcher
import folder_paths
import gguf
import nodes
import torch
from safetensors.torch import load_file, save_file
from stock import wan_calls

from splitreel.benchmarks import wan_files
from splitreel.comfyui.caller import gguf_pack
from splitreel.comfyui.families.ltx.tiny import randomise
from splitreel.comfyui.worker import gguf_layers
from splitreel.comfyui.worker.loras import install_loras
from splitreel.parallel.hooks import replaced
from splitreel.workers.worker.context import WorkerContext

TYPES = gguf.GGMLQuantizationType
# The arguments of each kind of layer, and an input.
LAYERS = {
    "Linear": ((256, 256), lambda: torch.randn(3, 256)),
    "Conv2d": ((16, 256, 4), lambda: torch.randn(1, 16, 5, 5)),
    "Embedding": ((4, 256), lambda: torch.tensor([3, 0])),
    "LayerNorm": ((256,), lambda: torch.randn(3, 256)),
    "GroupNorm": ((2, 256), lambda: torch.randn(3, 256)),
}


def pack(module):
    return sys.modules[f"{nodes.NODE_CLASS_MAPPINGS['UnetLoaderGGUF'].__module__.rpartition('.')[0]}.{module}"]


def write_wan(name):
    """Blocks' matrices in Q8_0, and in BF16 all else that the pack can load so. And a LoRA on biases and norms too."""
    wan_calls.write_files()
    network = randomise(wan_files.empty_transformer(**wan_calls.MODELS["i2v"]))
    writer = gguf.GGUFWriter(Path(folder_paths.models_dir, "diffusion_models", name), "wan")
    writer.add_string("config", json.dumps({"transformer": {"num_heads": 5, "text_dim": 48}}))
    lora = load_file(wan_calls.path_of("lora", "loras"))
    for key, weight in network.state_dict().items():
        is_matrix = key.startswith("blocks") and weight.ndim == 2
        kind = TYPES.Q8_0 if is_matrix else TYPES.BF16 if weight.ndim <= 2 else TYPES.F32
        writer.add_tensor(key, gguf.quants.quantize(weight.numpy(), kind), raw_dtype=kind)
        if weight.ndim == 1:
            difference = key.replace(".bias", ".diff_b").replace(".weight", ".diff")
            lora[f"diffusion_model.{difference}"] = 0.05 * torch.randn(weight.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(lora, wan_calls.path_of("biases", "loras"))


def stored(kind, count):
    """Bytes of that type. Where the gguf package cannot quantise to it, small ones are valid and finite."""
    try:
        return torch.from_numpy(gguf.quants.quantize(torch.randn(count // 256, 256).numpy(), kind))
    except NotImplementedError:
        block, size = gguf.GGML_QUANT_SIZES[kind]
        return torch.randint(0, 48, (count // block, size), dtype=torch.uint8)


def unequal_layers():
    """The number of cases, and those in which the outputs differ: with weight and bias quantised, and patched."""
    torch.manual_seed(0)
    ops, cases, unequal = pack("ops"), 0, []
    for kind in pack("dequant").dequantize_functions:
        for name, (arguments, make_input) in LAYERS.items():
            theirs, ours = (getattr(each, name)(*arguments) for each in (ops.GGMLOps, gguf_layers._Operations))
            ours.quantised, ours.patches = {}, {}
            for key, hollow in list(ours.named_parameters()):
                data, patches = (
                    stored(kind, hollow.numel()),
                    [(0.5, ("diff", (torch.randn(hollow.shape),)), 1.0, None, None)],
                )
                ours._parameters[key] = torch.nn.Parameter(data, requires_grad=False)
                ours.quantised[key], ours.patches[key] = (kind, hollow.shape), patches
                tensor = ops.GGMLTensor(data, tensor_type=kind, tensor_shape=hollow.shape, patches=[(patches, key)])
                setattr(theirs, key, torch.nn.Parameter(tensor, requires_grad=False))
            gguf_layers.use_dequantiser(gguf_pack.dequantiser_of(ops.GGMLOps.Linear(1, 1)))
            x, cases = make_input(), cases + 1
            if not torch.equal(ours(x), theirs(x)):
                unequal.append(f"{kind.name} {name}")
    return cases, unequal


def patches_as_the_pack_where_comfyui_takes_float16():
    """An unquantised weight, on a device whose LoRAs ComfyUI computes in float16, as it does on most GPUs."""
    layer, cpu = torch.nn.Linear(8, 8).requires_grad_(False), torch.device("cpu")
    patcher = pack("nodes").GGUFModelPatcher(torch.nn.Sequential(layer), cpu, cpu)
    patcher.add_patches({"0.bias": (torch.randn(8),)})
    worker = comfy.model_patcher.ModelPatcher(torch.nn.Sequential(gguf_layers.GgufLinear(8, 8)), cpu, cpu)
    worker.model[0].quantised = {}
    worker.model.load_state_dict(patcher.model.state_dict())
    sent = {"patches": patcher.patches, "bundles": [], "force_cast": False, "dynamic": None}
    with replaced(mm, "LORA_COMPUTE_DTYPES", {cpu: torch.float16}):
        edits = install_loras(sent, worker, WorkerContext.alone(), prefix="")
        patcher.patch_weight_to_device("0.bias", cpu)
        return torch.equal(edits["0.bias"].apply(), layer.bias)


def asks_for_its_forward():
    return gguf_layers.GgufLinear(1, 1).comfy_force_forward
