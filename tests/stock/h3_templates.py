"""ComfyUI's own MiniMax H3 templates as prompts, and tiny files for them. Runs inside ComfyUI."""

import functools
import json
from pathlib import Path

import comfyui_workflow_templates as templates
import folder_paths
from PIL import Image
from stock import h3_calls
from stock.official_graph import _widgets_of

from splitreel.benchmarks import h3_files, h3_vae_files, prompt_nodes, text_files
from splitreel.workers.caller.config import ParallelConfig


def names():
    folder = Path(templates.get_asset_path("video_minimax_h3_t2v", "video_minimax_h3_t2v.json")).parent
    return sorted(path.stem.removeprefix("video_minimax_h3_") for path in folder.glob("video_minimax_h3_*.json"))


def prompt(name):
    """Its nodes up to the video. A subgraph's widgets keep their inner values, and the video's size is not linked."""
    name = f"video_minimax_h3_{name}"
    outer = json.loads(Path(templates.get_asset_path(name, f"{name}.json")).read_bytes())
    (inner,) = outer.get("definitions", {}).get("subgraphs") or [outer]
    by_id = {node["id"]: node for graph in (outer, inner) for node in graph["nodes"]}
    origins, result = {link[0]: link[1:3] for link in outer["links"]}, {}
    if inner is not outer:
        (holder,) = [node for node in outer["nodes"] if node["type"] == inner["id"]]
        given = {slot["name"]: origins.get(slot.get("link")) for slot in holder["inputs"]}
        origins = {link["id"]: (link["origin_id"], link["origin_slot"]) for link in inner["links"]}
        origins |= {link: given.get(slot["name"]) for slot in inner["inputs"] for link in slot["linkIds"]}

    def add(node):
        inputs = dict(zip(_widgets_of(node["type"]), node.get("widgets_values") or (), strict=False))
        for slot in node.get("inputs", ()):
            if (origin := origins.get(slot.get("link"))) and by_id[origin[0]]["type"] != "ResolutionSelector":
                inputs[slot["name"]] = [add(by_id[origin[0]]), origin[1]]
        result[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
        return str(node["id"])

    add(next(node for node in inner["nodes"] if node["type"] == "CreateVideo"))
    return result


@functools.cache
def _write_files():
    h3_calls.write_files()
    h3_vae_files.write_vae(h3_calls.path_of("video", "vae"))
    h3_files.write_audio_vae(h3_calls.path_of("audio", "vae"))
    text_files.write_qwen(h3_calls.path_of("qwen", "text_encoders"), h3_files.TINY["text_dim"], 2)
    Image.radial_gradient("L").convert("RGB").save(Path(folder_paths.get_input_directory(), "h3.png"))


def prepare(devices):
    _write_files()
    h3_vae_files.fit(ParallelConfig(devices))


def audio_vae():
    return h3_files.load_audio_vae(h3_calls.path_of("audio", "vae"))


def clip():
    return prompt_nodes.load_clip([str(h3_calls.path_of("qwen", "text_encoders"))])
