"""Taking in a prompt that a person has saved or a program has sent."""

from __future__ import annotations

import json
from typing import Any, BinaryIO

Node = dict[str, Any]
Prompt = dict[str, Node]
Link = tuple[str, int]  # a node's id and one of its outputs

MOST_BYTES, MOST_NODES, MOST_DEPTH = 32 << 20, 10_000, 64
_LONGEST_TITLE = 120
_EXPORT = "In ComfyUI, save the graph with File > Export (API)."


def read_document(file: BinaryIO) -> Any:
    data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"It is larger than {MOST_BYTES >> 20} MiB. Keep images and videos in files of their own.")
    try:
        return json.loads(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ValueError(f"It is not JSON ({error}). {_EXPORT}") from None


def prompt_in(document: Any) -> Prompt:
    """The prompt itself, which may be wrapped as for POST /prompt. Changing it changes `document`."""
    if not isinstance(document, dict):
        raise ValueError(f"It is not a prompt, which is an object of nodes by their ids. {_EXPORT}")
    if isinstance(document.get("nodes"), list):
        raise ValueError(f"It is a workflow in the editor's format. {_EXPORT}")
    wrapped = document.get("prompt")
    prompt = wrapped if isinstance(wrapped, dict) and "class_type" not in wrapped else document
    if len(prompt) > MOST_NODES:
        raise ValueError(f"It has {len(prompt)} nodes, and the limit is {MOST_NODES}. Divide it.")
    _check_depth(document)
    for node_id, node in prompt.items():
        is_node = isinstance(node, dict) and isinstance(node.get("inputs"), dict)
        if not (is_node and isinstance(node.get("class_type"), str | None)):
            raise ValueError(f'Its entry "{node_id}" is not a node with a class_type and inputs. {_EXPORT}')
    return prompt


def links_into(node: Node) -> dict[str, Link]:
    """By input name."""
    return {
        name: (value[0], value[1])
        for name, value in node["inputs"].items()
        if isinstance(value, list) and [type(part) for part in value] == [str, int]
    }


def setting_of(prompt: Prompt, node_id: str, name: str) -> Any:
    """An input's value, also if a Primitive node holds it. None if only a run would tell."""
    for _ in range(MOST_DEPTH):
        link = links_into(prompt[node_id]).get(name)
        if link is None:
            return prompt[node_id]["inputs"].get(name)
        if link[0] not in prompt or not str(prompt[link[0]].get("class_type")).startswith("Primitive"):
            break
        node_id, name = link[0], "value"
    return None


def title_of(node: Node) -> str:
    meta = node.get("_meta")
    title = meta.get("title") if isinstance(meta, dict) else None
    return str(title or node.get("class_type") or "unnamed")[:_LONGEST_TITLE]


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(MOST_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, (dict, list))]):
            return
    raise _too_deep()


def _too_deep() -> ValueError:
    return ValueError(f"It is nested more than {MOST_DEPTH} levels deep, which no prompt is. {_EXPORT}")
