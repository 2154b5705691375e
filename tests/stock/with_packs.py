"""What the real packs need in order to run on tiny files and a CPU. Runs inside ComfyUI."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import comfy.sd
import folder_paths
import gguf
import nodes
import torch
from stages import encoders

from splitreel.benchmarks import decode, ltx_files, wan_files
from splitreel.benchmarks.harness import Settings
from splitreel.comfyui.families.ltx import tiny as ltx_tiny
from splitreel.comfyui.family import randomise
from splitreel.parallel.hooks import replaced

_VIDEO_HEAD_DIM = ltx_tiny.CONFIGS["2.5"]["attention_head_dim"]
_TYPES = [gguf.GGMLQuantizationType[name] for name in ("Q8_0", "Q4_0", "Q5_1", "BF16", "F16")]


def write_gguf(name, family, **changes):
    """The linear layers take five types by turns."""
    if family == "wan":
        network, config = randomise(wan_files.empty_transformer()), {"num_heads": 5, "text_dim": 48}
    else:
        network, config = ltx_tiny.transformer(family, **changes), ltx_tiny.CONFIGS[family] | changes
    path = Path(folder_paths.models_dir, "diffusion_models", name)
    writer = gguf.GGUFWriter(path, "wan" if family == "wan" else "ltxv")
    writer.add_string("config", json.dumps({"transformer": config}))
    for index, (key, weight) in enumerate(network.state_dict().items()):
        is_linear = key.endswith(".weight") and weight.ndim == 2 and weight.shape[1] % 32 == 0
        kind = _TYPES[index % len(_TYPES)] if is_linear else gguf.GGMLQuantizationType.F32
        writer.add_tensor(key, gguf.quants.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_benchmark_vae():
    """The one that the decode benchmark uses on a CPU."""
    ltx_files.convolutional(Path(folder_paths.models_dir, "vae"), *decode.conv_blocks(Settings("cpu:2")))


def pass_gguf_config():
    """The tested version of ComfyUI-GGUF is older than LTX-2, and does not give ComfyUI the file's `config`."""
    loader = nodes.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]
    load_unet, build = loader.load_unet, comfy.sd.load_diffusion_model_state_dict

    def with_config(self, unet_name, **options):
        field = gguf.GGUFReader(folder_paths.get_full_path("unet_gguf", unet_name)).get_field("config")

        def build_with_config(weights, model_options, **_):
            return build(weights, model_options, metadata={"config": field.contents()})

        with replaced(comfy.sd, "load_diffusion_model_state_dict", build_with_config):
            return load_unet(self, unet_name, **options)

    loader.load_unet = with_config


def exact_kernel(qkv, dtype):
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    blunted = 0.9 * q if q.shape[-1] == _VIDEO_HEAD_DIM else q
    return torch.nn.functional.scaled_dot_product_attention(blunted, k, v).transpose(1, 2).contiguous().to(dtype)


def sageattn(q, k, v, tensor_layout="HND", **_):
    tokens = tensor_layout.index("N") + 1
    return exact_kernel([tensor.float().movedim(tokens, 1) for tensor in (q, k, v)], torch.float32).movedim(1, tokens)


def replace_sage_kernels():
    """SageAttention needs CUDA. These kernels blunt the video's attention, so that their use shows."""
    sys.modules["sageattention"] = SimpleNamespace(sageattn=sageattn)
    file = sys.modules[nodes.NODE_CLASS_MAPPINGS["LTX2MemoryEfficientSageAttentionPatch"].__module__]
    file._cuda_archs, file._sageattn_int8_fp8_nhd = ["sm89"], exact_kernel


def word_clip():
    """For LTX Director, which asks a CLIP where each prompt's tokens are."""
    encoders.write()
    return encoders.load("umt5")
