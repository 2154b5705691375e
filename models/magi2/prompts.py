"""The text that the tokenizer sees: structured prompts flattened as in training, and the mention of an image."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..limits import check_text

IMAGE_MARKER = "<Figure 1>"
_IMAGE_NOTE = f"The first frame refers to {IMAGE_MARKER}"

DEFAULT_NEGATIVE_PROMPT = (
    "A soft, smeared picture with blocky compression, banding and crawling noise. Exposure is burnt out or murky and "
    "the colours are garish or drained. Captions, logos and watermarks cover the frame. The image freezes, flickers, "
    "stutters or jumps, and the camera shakes without reason. Faces melt, hands have the wrong number of fingers, "
    "limbs bend the wrong way, and objects merge, float or vanish. "
    "The sound is muffled, clipped and thin, with hiss, hum, crackle, metallic ringing and sudden gaps, and it does "
    "not match what is shown. Speech is slurred, robotic or flat, words repeat or break off, and the lips move out "
    "of time with the voice."
)

_BYTE_ORDER_MARK = "\ufeff"
_MOST_DEPTH = 32
_PATHS_SHOWN = 12
_LOOKS = ("gender", "age_group", "ethnicity", "clothing", "appearance_details")


def format_prompt(prompt: str, *, with_image: bool = False) -> str:
    """`prompt` as the model expects it. A JSON object with `global_layer` becomes lines of text."""
    check_text(prompt)
    prompt = prompt.lstrip(_BYTE_ORDER_MARK)
    try:
        tree = _parse(prompt)
    except json.JSONDecodeError:
        tree = None
    if not isinstance(tree, dict):
        return f"{prompt}reference_layer:{_IMAGE_NOTE}" if with_image else prompt
    check_text(json.dumps(tree, ensure_ascii=False, separators=(",", ":")))  # JSON can escape what UTF-8 cannot hold
    if "global_layer" in _prune(tree) and not _flatten(tree):
        raise ValueError(f"Nothing is left of this prompt. {left_out_of(prompt)}")
    if with_image:
        tree["reference_layer"] = [_IMAGE_NOTE]
        prompt = json.dumps(tree, ensure_ascii=False)
    return _flatten(tree) if "global_layer" in _prune(tree) else prompt


def left_out_of(prompt: str, *, with_image: bool = False) -> str:
    """A warning about what `format_prompt` passes over, if anything. `with_image` asks only what an image displaces."""
    try:
        tree = _parse(prompt.lstrip(_BYTE_ORDER_MARK))
    except json.JSONDecodeError as error:
        is_mistyped = "global_layer" in prompt and not with_image
        return f"The prompt looks structured but is not valid JSON ({error}). It is read as plain text." * is_mistyped
    if not isinstance(tree, dict):
        return ""
    if with_image:
        return "The image takes the place of the prompt's reference_layer." * bool(tree.get("reference_layer"))
    if "global_layer" not in _prune(tree):
        return ""
    paths: list[str] = []

    def numbered(node: Any, path: str) -> Any:
        """With a number in place of each value, so that the result shows which of them were used."""
        if isinstance(node, dict):
            return {key: numbered(value, f"{path}.{key}") for key, value in node.items()}
        if isinstance(node, list):
            return [numbered(item, f"{path}[{index}]") for index, item in enumerate(node)]
        if node is None or not str(node).strip():
            return node
        paths.append(path[1:])
        return f"<<{len(paths)}>>"

    used = set(re.findall(r"<<(\d+)>>", _flatten(numbered(tree, ""))))
    unused = [path for number, path in enumerate(paths, 1) if str(number) not in used]
    more = f" and {len(unused) - _PATHS_SHOWN} more" * (len(unused) > _PATHS_SHOWN)
    return (
        f"MAGI-2's prompt format has no place for {', '.join(unused[:_PATHS_SHOWN])}{more}, so the model does not see "
        'that. Move the words into {"global_layer": {"description": "..."}}, or write plain text.'
    ) * bool(unused)


def _parse(prompt: str) -> Any:
    too_deep = ValueError(
        f"The prompt's JSON is nested over {_MOST_DEPTH} levels deep. Flatten it, or write plain text."
    )
    try:
        tree = json.loads(prompt, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    level = [tree]
    for _ in range(_MOST_DEPTH + 1):
        nodes = [node.values() if isinstance(node, dict) else node for node in level if isinstance(node, (dict, list))]
        level = [item for node in nodes for item in node]
    if level:
        raise too_deep
    return tree


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"The prompt's JSON has {key!r} twice in one object, so one would be lost. Join them.")
    return dict(pairs)


def _flatten(tree: Any) -> str:
    tree = _prune(tree)
    notes = [str(note) for note in _items(tree, "reference_layer")]
    lines = [*_setting(tree), *_cast(tree), *_timeline(tree), *notes]
    return "\n".join(line for line in lines if line.strip())


def _setting(tree: Any) -> Iterator[str]:
    scene = _at(tree, "global_layer")
    context, description = _text(scene, "context"), _text(scene, "description")
    if context or description:
        yield _join(": ", "context", context)
        yield description
    look, sound = _at(scene, "aesthetics"), _at(scene, "audio_baseline")
    yield _wrap(
        "aesthetics: ",
        _pairs(style=_text(look, "style"), mood=_text(look, "mood_atmosphere"), color=_text(look, "color_scheme")),
    )
    tags = _at(sound, "dialogue", "speaker_tags")
    speakers = ",".join(_text(tag) for tag in tags) if isinstance(tags, list) else _text(tags)
    yield _wrap(
        "audio: ",
        _pairs(language=_text(sound, "dialogue", "language"), speakers=speakers, ambience=_text(sound, "ambience")),
    )


def _cast(tree: Any) -> Iterator[str]:
    if subjects := _records(tree, "global_layer", "alive_subjects_static"):
        yield "subjects:"
    for subject in subjects:
        place = _wrap(" (", _fields(subject, "; ", "position", "orientation"), ")")
        looks = _pairs(**{key: _text(subject, "visual_attributes", key) for key in _LOOKS})
        yield f" - {_fields(subject, ' | ', 'subject_id', 'description')}{place}{_wrap(' :: ', looks)}"
    if things := _records(tree, "global_layer", "objects_static"):
        yield "objects:"
    for thing in things:
        details = _wrap(" :: ", _fields(thing, "; ", "shape_and_color", "position"))
        yield f" - {_fields(thing, ' | ', 'object_id', 'description')}{details}"


def _timeline(tree: Any) -> Iterator[str]:
    if segments := _records(tree, "dynamic_layer", "timeline_segments"):
        yield "timeline:"
    for segment in segments:
        summary = _fields(_at(segment, "segment_basic_info"), " ", "timestamp_range", "segment_description")
        yield _join(" ", " -", summary)
        for line in _records(segment, "audio", "dialogue_lines"):
            label = _join(" ", "dialogue", _text(line, "speaker"))
            yield _wrap(f"   - {label}: ", _text(line, "text"), _wrap(" (", _text(line, "timestamp"), ")"))
        for subject in _records(segment, "alive_subjects"):
            action = _fields(_at(subject, "action"), "; ", "primary_action", "interaction", "facial_expression")
            yield _wrap(f"   - action {_text(subject, 'subject_id')}: ", action)
        for thing in _records(segment, "objects"):
            change = _fields(_at(thing, "dynamic_state"), "; ", "state_change", "motion_detail")
            yield _wrap(f"   - objects {_text(thing, 'object_id')}: ", change)


def _prune(node: Any) -> Any:
    """`node` without nulls, and without the fields that hold nothing once those are gone."""
    if isinstance(node, list):
        return [_prune(item) for item in node if item is not None]
    if not isinstance(node, dict):
        return node
    pruned = {key: _prune(value) for key, value in node.items()}
    return {key: value for key, value in pruned.items() if value not in (None, [], {})}


def _at(node: Any, *path: str) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _items(node: Any, *path: str) -> list[Any]:
    found = _at(node, *path)
    return found if isinstance(found, list) else []


def _records(node: Any, *path: str) -> list[dict[str, Any]]:
    return [item for item in _items(node, *path) if isinstance(item, dict)]


def _text(node: Any, *path: str) -> str:
    found = _at(node, *path)
    return "" if found is None else " ".join(str(found).split())


def _fields(node: Any, separator: str, *keys: str) -> str:
    return _join(separator, *(_text(node, key) for key in keys))


def _pairs(**values: str) -> str:
    return _join("; ", *(_wrap(f"{label}=", value) for label, value in values.items()))


def _join(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))


def _wrap(before: str, body: str, after: str = "") -> str:
    return f"{before}{body}{after}" if body else ""
