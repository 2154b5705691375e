"""ComfyUI's own LTX-2.5 text-to-video template as a prompt, and the files that it needs. Runs inside ComfyUI."""

import json
from pathlib import Path

import comfy.model_management as mm
import comfyui_workflow_templates as templates
import folder_paths
import nodes
import torch
from safetensors.torch import save_file

from splitreel.benchmarks.released_files import write_transformer
from splitreel.parallel.weights.checkpoint import map_safetensors

_WIDGETS = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")
_ARITHMETIC = ("ComfyMathExpression", "ComfySwitchNode")


def prompt(values):
    """Its nodes up to the video, with `values` by class in place of their widgets', and noise for each text."""
    template = json.loads(Path(templates.get_asset_path("video_ltx2_5_t2v", "video_ltx2_5_t2v.json")).read_bytes())
    (graph,) = template["definitions"]["subgraphs"]
    by_id, links, result = (
        {node["id"]: node for node in graph["nodes"]},
        {each["id"]: each for each in graph["links"]},
        {},
    )

    def add(node):
        kind, inputs = node["type"], {}
        if kind == "CLIPTextEncode":
            arguments = json.dumps({"seed": node["id"], **values[kind]})
            kind, inputs = "TestMake", {"function": "stock.official_graph:text", "arguments": arguments}
        else:
            inputs = dict(zip(_widgets_of(kind), node.get("widgets_values") or (), strict=False)) | values.get(kind, {})
            for slot in node.get("inputs", ()):
                link = links.get(slot.get("link"))
                source = link and by_id.get(link["origin_id"])
                if source and source["type"] not in _ARITHMETIC:
                    inputs[slot["name"]] = [add(source), link["origin_slot"]]
        result[str(node["id"])] = {"class_type": kind, "inputs": inputs}
        return str(node["id"])

    add(next(node for node in by_id.values() if node["type"] == "CreateVideo"))
    return result


def _widgets_of(kind):
    declared = nodes.NODE_CLASS_MAPPINGS[kind].INPUT_TYPES()
    inputs = declared["required"] | declared.get("optional", {})
    return [name for name, (of, *_) in inputs.items() if isinstance(of, list) or any(w in of for w in _WIDGETS)]


def text(seed, tokens, width):
    context = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(seed))
    return [[context, {"unprocessed_ltxav_embeds": True}]]


def write_released(model, lora, **changes):
    """The int8 transformer with random weights, and a LoRA of rank 16 on its blocks' video layers."""
    path = Path(folder_paths.models_dir, "diffusion_models", model)
    write_transformer(path, True, lambda name: True, mm.get_torch_device(), **changes)
    factors, generator = {}, torch.Generator().manual_seed(0)
    for name, weight in map_safetensors(path).items():
        if weight.dtype == torch.int8 and (".attn1." in name or ".ff." in name):
            layer = name.removeprefix("model.").removesuffix(".weight")
            for half, shape in (("A", (16, weight.shape[1])), ("B", (len(weight), 16))):
                factors[f"{layer}.lora_{half}.weight"] = (0.01 * torch.randn(shape, generator=generator)).bfloat16()
    save_file(factors, Path(folder_paths.models_dir, "loras", lora))


def use_dynamic_vram(is_on):
    import comfy.model_patcher
    from stock.dynamic_vram import DynamicOnCpu

    comfy.model_patcher.CoreModelPatcher = DynamicOnCpu if is_on else comfy.model_patcher.ModelPatcher
