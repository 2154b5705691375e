"""Reading the tensor names of an LTX LoRA, as each trainer writes them.

kohya's trainers join a layer's path with underscores, so all names are compared in that form.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from ...parallel.weights.checkpoint import read_header

_ENDING = re.compile(r"(.+?)(?:[._]lora(?:_linear_layer)?[._](A|B|down|up)(?:\.default)?(?:\.weight)?|\.(alpha))")
_ROLES = {"A": "down", "B": "up"}
_PREFIXES = re.compile(r"^((base_model|model|diffusion_model|lora|lycoris|unet|transformer(?!_blocks))_)*")
# Lightricks' and ComfyUI's names to diffusers', applied in order.
_RENAMES = (
    (r"^(audio_)?patchify_proj", r"\1proj_in"),
    (r"^(audio_)?adaln_single", r"\1time_embed"),
    (r"^(audio_)?prompt_adaln_single", r"\1prompt_adaln"),
    (r"^av_ca_(video|audio)_scale_shift_adaln_single", r"av_cross_attn_\1_scale_shift"),
    (r"^av_ca_a2v_gate_adaln_single", "av_cross_attn_video_a2v_gate"),
    (r"^av_ca_v2a_gate_adaln_single", "av_cross_attn_audio_v2a_gate"),
    (r"^(connectors_|text_embedding_projection_)+", ""),
    (r"^(video_|audio_)?aggregate_embed", r"\1text_proj_in"),
    (r"^embeddings_connector", "video_connector"),
    (r"^(video|audio)_embeddings_connector", r"\1_connector"),
    (r"transformer_1d_blocks", "transformer_blocks"),
)
_PARTS = {
    "connectors": re.compile(r"(video_|audio_)?(text_proj_in|connector_)"),
    "transformer": re.compile(
        r"transformer_blocks_|av_cross_attn_|(audio_)?(proj_in|proj_out|time_embed|prompt_adaln|caption_projection)"
    ),
}


@dataclass
class LoraLayer:
    part: str  # of the pipeline
    name: str  # as the file has it
    tensors: dict[str, str] = field(default_factory=dict)  # their names in the file, for "down", "up" and "alpha"


def layers_in(file: Path) -> dict[str, LoraLayer]:
    """From the header alone, by diffusers' name for each layer with underscores for its dots."""
    if file.suffix.lower() not in (".safetensors", ".sft"):
        raise ValueError(f"{file.name} is not a .safetensors file, which pipelines need a LoRA to be.")
    layers: dict[str, LoraLayer] = {}
    for name in read_header(file).tensors:
        match = _ENDING.fullmatch(name)
        key = _in_diffusers(match[1]) if match else ""
        part = next((part for part, start in _PARTS.items() if start.match(key)), None)
        if match is None or part is None:
            raise ValueError(
                f"{file.name} is not an LTX LoRA that pipelines can apply: it has the tensor {name}. "
                "Choose a plain LoRA for this model, or use it with ComfyUI's own loaders."
            )
        layer, role = layers.setdefault(key, LoraLayer(part, match[1])), match[2] or match[3]
        if (other := layer.tensors.setdefault(_ROLES.get(role, role), name)) != name:
            raise ValueError(f"{file.name} changes one layer twice, as {other} and as {name}. Remove one of them.")
    layers = {key: layer for key, layer in layers.items() if layer.tensors.keys() != {"alpha"}}
    if halved := next((layer for layer in layers.values() if not layer.tensors.keys() >= {"down", "up"}), None):
        raise ValueError(f"{file.name} has only one of the two factors for {halved.name}. Download it again.")
    if not layers:
        raise ValueError(f"{file.name} holds no tensors. Download it again.")
    return layers


def parts_changed_by(file: Path) -> set[str]:
    """Which of a pipeline's components the LoRA changes."""
    return {layer.part for layer in layers_in(file).values()}


def _in_diffusers(name: str) -> str:
    name = _PREFIXES.sub("", name.replace(".", "_"))
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
