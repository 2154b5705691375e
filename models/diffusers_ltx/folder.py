"""Reading an LTX folder in diffusers' format: what it holds, whether it is whole, and its modules."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open

from ...parallel.weights.mapped import map_safetensors

VIDEO_TRANSFORMER = "LTXVideoTransformer3DModel"
AUDIO_VIDEO_TRANSFORMER = "LTX2VideoTransformer3DModel"

_STEMS = ("diffusion_pytorch_model", "model")
_REDOWNLOAD = "Download it again."
_LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise ValueError(f"{path} is missing. {_REDOWNLOAD}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). {_REDOWNLOAD}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object. {_REDOWNLOAD}")
    return content


def read_config(part: Path) -> dict[str, Any]:
    return read_json(part / "config.json")


def detect_family(folder: Path) -> str:
    index = read_json(folder / "model_index.json")
    entry = index.get("transformer")  # [library, class]
    transformer = entry[-1] if isinstance(entry, list) and entry else None
    if transformer not in (VIDEO_TRANSFORMER, AUDIO_VIDEO_TRANSFORMER):
        raise ValueError(
            f"{folder} holds a {index.get('_class_name', 'pipeline of unknown kind')}, which has no LTX transformer. "
            "Choose an LTX-Video, LTX-2 or MAGI-2 folder."
        )
    if transformer == VIDEO_TRANSFORMER:
        return "LTX-Video"
    if not read_config(folder / "transformer").get("cross_attn_mod"):
        return "LTX-2.0"
    return "LTX-2.5" if read_config(folder / "text_encoder").get("model_type", "").startswith("gemma4") else "LTX-2.3"


def required_parts(family: str) -> list[str]:
    """The components with weights that every run needs."""
    return [
        "transformer",
        "text_encoder",
        "vae",
        *([] if family == "LTX-Video" else ["connectors", "audio_vae", "vocoder"]),
    ]


def weight_files(part: Path) -> list[Path]:
    """A component's safetensors files, each checked to be whole. Where there is an index, files it omits are stale."""
    if read_config(part).get("quantization_config"):
        raise ValueError(
            f"{part} is quantised, which pipelines do not support. Use the bfloat16 folder, with weights set to shard "
            "or stream if it does not fit, or load an fp8 or int8 file with ComfyUI's own loaders."
        )
    files = _listed_weights(part)
    if files is None:
        files = [path for stem in _STEMS if (path := part / f"{stem}.safetensors").is_file()][:1]
    if not files:
        raise ValueError(f"{part} has no .safetensors weights, or lacks their index file. {_REDOWNLOAD}")
    for file in files:
        tensor_shapes(file)
    return files


def check_tokenizer(part: Path) -> None:
    """Without its vocabulary, transformers would build an empty tokenizer and say nothing."""
    read_json(part / "tokenizer_config.json")
    if (part / "tokenizer.json").exists() or not any(part.glob("*.model")):
        read_json(part / "tokenizer.json")


def read_schedule(part: Path) -> dict[str, Any]:
    config = read_json(part / "scheduler_config.json")
    name = str(config.get("_class_name"))
    if not hasattr(diffusers.schedulers, name):
        raise ValueError(f"{part} holds a {name!r}, which diffusers {diffusers.__version__} lacks. Upgrade diffusers.")
    return config


def files_to_download(folder: Path, refining: bool) -> list[str]:
    """Patterns for what a run reads, given a folder with only the JSON files. Repositories hold much more."""
    parts = [*required_parts(detect_family(folder)), "diffusion_decoder", *["latent_upsampler"] * refining]
    patterns = ["tokenizer/*"]
    for part in parts:
        listed = _listed_weights(folder / part)
        names = [f"{stem}.safetensors" for stem in _STEMS] if listed is None else [file.name for file in listed]
        patterns += [f"{part}/{name}" for name in names]
    return patterns


def _listed_weights(part: Path) -> list[Path] | None:
    for stem in _STEMS:
        if (index := part / f"{stem}.safetensors.index.json").is_file():
            return [part / Path(name).name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    return None


def tensor_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """From the header alone, which safetensors checks against the file's length."""
    if not file.is_file():
        raise ValueError(f"{file} is missing. {_REDOWNLOAD}")
    try:
        with safe_open(file, "numpy") as tensors:
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.offset_keys()}
    except SafetensorError as error:
        with file.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError(f"{file} is only a pointer. Run `git lfs pull` in the cloned folder.") from None
        raise ValueError(f"{file} is cut off or damaged ({error}). {_REDOWNLOAD}") from None


def count_parameters(part: Path) -> int:
    return sum(torch.Size(shape).numel() for file in weight_files(part) for shape in tensor_shapes(file).values())


def map_tensors(part: Path) -> dict[str, torch.Tensor]:
    """Views of the files: nothing is read until it is used, and processes share the pages."""
    return {name: tensor for file in weight_files(part) for name, tensor in map_safetensors(file).items()}


def build_empty(part: Path, **leave_out: int) -> Any:
    """The diffusers module that `part` describes, with its parameters on the meta device.

    `leave_out` overrides sizes for the build alone: the module's config still tells the truth.
    """
    config = read_config(part)
    name = config.get("_class_name", "")
    module_class: Any = getattr(diffusers, name, None) or getattr(diffusers.pipelines.ltx2, name, None)
    if diffusers.ModelMixin not in getattr(module_class, "__mro__", ()):
        raise ValueError(f"{part} holds a {name!r}, which diffusers {diffusers.__version__} lacks. Upgrade diffusers.")
    with init_empty_weights(include_buffers=False):
        module = module_class.from_config(config | leave_out)
    module.register_to_config(**{name: config[name] for name in leave_out})
    return module.eval().requires_grad_(False)


def load_mapped(part: Path) -> Any:
    """A diffusers module whose weights are views of its files, in the dtype they are stored in."""
    module, tensors = build_empty(part), map_tensors(part)
    for name, expected in module.state_dict().items():
        if name not in tensors:
            raise ValueError(f"{part} lacks the tensor {name}. {_REDOWNLOAD}")
        if tensors[name].shape != expected.shape:
            raise ValueError(
                f"{name} in {part} has shape {tuple(tensors[name].shape)}, but its config.json calls for "
                f"{tuple(expected.shape)}. {_REDOWNLOAD}"
            )
    if extra := module.load_state_dict(tensors, strict=False, assign=True).unexpected_keys:
        raise ValueError(
            f"{part} has {len(extra)} tensors that diffusers {diffusers.__version__} does not use, such as {extra[0]}. "
            "Upgrade diffusers."
        )
    return module


def load_hollow(part: Path, dtype: torch.dtype) -> Any:
    """A module for the caller: its real class, config and latent statistics, but every parameter is empty."""
    module = build_empty(part)
    for owner in module.modules():
        for name, _ in list(owner.named_parameters(recurse=False)):
            setattr(owner, name, torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False))
    tensors = map_tensors(part)
    for name in ("latents_mean", "latents_std"):
        if name not in tensors:
            raise ValueError(f"{part} lacks the tensor {name}. {_REDOWNLOAD}")
        setattr(module, name, tensors[name].to(dtype, copy=True))
    return module
