"""Our templates, and how to run them with tiny models in place of the real ones."""

import copy
import json

from PIL import Image

from support import h3_graphs, tiny_pipelines
from support.comfy_server import PACK
from support.ltx_files import file_name
from support.magi2_tiny import write_magi2
from support.wan_graphs import wan_file

FOLDER = PACK / "workflows"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
SETUP_CHECK = "Set-up check"

_TINY = {
    "ltx-2.5-22b-distilled-transformer-comfy-int8-convrot.safetensors": file_name("2.5-int8"),
    "ltx-2.5-video-vae-bf16.safetensors": file_name("2.5-video-vae"),
    "ltx-2.5-audio-vae-bf16.safetensors": file_name("2.5-audio-vae"),
    "ltx-2.5-latent-spatial-upscaler-x2-bf16-1.0.safetensors": file_name("upscaler"),
    "ltx-2.3-22b-distilled-fp8.safetensors": file_name("2.3-fp8"),
    "ltx-video-2b-v0.9.5.safetensors": file_name("video"),
    "wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors": wan_file("fp8"),
    "wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors": wan_file("t2v"),
    "wan_2.1_vae.safetensors": wan_file("2.1"),
    "LTX-2.5-Diffusers": "templates-ltx",
    "MAGI-2-preview": "templates-magi2",
}
_TEXT_FAMILIES = {"LTX-2.5": "2.5", "LTX-2.3": "2.3", "LTX-Video": "video", "Wan": "wan"}
_SMALL = {"width": 96, "height": 64, "length": 9, "frames": 9, "steps": 2}
_REFINED = {"width": 128, "height": 96}


def template(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def twin(name):
    return json.loads((FOLDER / "api" / f"{name}.json").read_text(encoding="utf-8"))


def nodes_of(prompt, class_type):
    return {node_id: node for node_id, node in prompt.items() if node.get("class_type") == class_type}


def without_launchers(prompt):
    launchers = nodes_of(prompt, "SplitreelLauncher")
    rest = {node_id: copy.deepcopy(node) for node_id, node in prompt.items() if node_id not in launchers}
    for node in rest.values():
        for name, value in node["inputs"].items():
            if isinstance(value, list) and value[0] in launchers:
                node["inputs"][name] = launchers[value[0]]["inputs"][("model", "vae", "clip")[value[1]]]
    return rest


def write_tiny_inputs(server):
    tiny_pipelines.save_pipeline(server.models / "diffusers" / _TINY["LTX-2.5-Diffusers"], "ltx-2.5")
    write_magi2(server.models / "diffusers" / _TINY["MAGI-2-preview"])
    server.call("stock.wan_calls:write_files")
    Image.radial_gradient("L").convert("RGB").save(server.base / "input/example.png")


def shrunk(prompt, name, devices="cpu:2", **launcher):
    """`prompt` with tiny files, a tiny video and a stand-in for the stock text encoders. No other link changes."""
    prompt = copy.deepcopy(prompt)
    for node_id, node in prompt.items():
        if name.startswith("MiniMax H3"):
            h3_graphs.shrink(node)
        inputs = node["inputs"]
        for key, value in inputs.items():
            if isinstance(value, str):
                inputs[key] = _TINY.get(value, value)
            elif isinstance(value, int):
                inputs[key] = _SMALL.get(key, value)
        match node["class_type"]:
            case "CLIPTextEncode":
                family = _TEXT_FAMILIES[name.split()[0]]
                node.update(class_type="TestText", inputs={"family": family, "seed": len(node_id + inputs["text"])})
            case "KSamplerAdvanced":
                inputs.update({key: 1 for key in ("start_at_step", "end_at_step") if inputs[key] == 10})
            case "PrimitiveInt":
                inputs["value"] = _SMALL["frames"]
            case "SplitreelRefine":
                inputs.update(_REFINED)
            case "SplitreelLauncher" | "SplitreelSetupCheck":
                if not name.startswith("MiniMax H3"):
                    inputs.pop("clip", None)  # the stand-in takes none
                inputs.update(launcher, **{"devices": devices} if devices else {})
    return prompt
