"""Our own parsers on seeded mutations of good input: each accepts or raises ValueError, within caps on time and memory.

SPLITREEL_FUZZ_CASES sets the number of cases for each parser.
"""

import json
import os
import random
import re
import time
import tracemalloc

import pytest
import torch
from safetensors.torch import save

from splitreel.models.diffusers_ltx.lora_names import layers_in
from splitreel.models.magi2.prompts import format_prompt, left_out_of
from splitreel.parallel.layout import Layout
from splitreel.parallel.packet import Packet, unpack
from splitreel.parallel.weights.checkpoint import map_safetensors
from splitreel.prompts.reading import prompt_in
from splitreel.prompts.rewiring import rewire
from splitreel.workers import protocol
from splitreel.workers.caller.clusters import read_cluster
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.devices import parse_devices
from support.graphs import text_to_latent
from support.magi2_tiny import DATA

CASES = int(os.environ.get("SPLITREEL_FUZZ_CASES", 1500))
MOST_SECONDS, MOST_BYTES = 5, 64 << 20
VALUES = [None, True, -1, 0, 2**31, 10**30, 1.5, float("nan"), "", "x", "\ud800", [], {}, [[]], [2**40] * 3, ["1", 9]]
VALUES += [{"range": [0, 10**18, 1]}, {"set": {"range": [0, 10**18, 1]}}, [0, 2**47, 2**47], "\0", "F32", "1"]
SCRAPS = ["[" * 5000, '{"a":' * 2000, "9" * 5000, "999", "\ufeff", "\0", "\udcff", "²", "٣", *',:=- "\\[]{}0']
MESSAGE = Packet(
    protocol.Job(
        1, protocol.Import("a", [torch.ones(2, 3), range(4), {1, 2}, (torch.int8, slice(1)), {"a": torch.Size([1])}])
    )
)
WEIGHTS = save({f"transformer.proj_in.lora_{half}.weight": torch.ones(2, 2) for half in "AB"}, {"a": "b"})
HEADER_END = 8 + int.from_bytes(WEIGHTS[:8], "little")


def mutate_tree(node, dice):
    if not isinstance(node, (dict, list)) or not node or dice.random() < 0.15:
        return dice.choice(VALUES)
    node, key = node.copy(), dice.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if dice.random() < 0.15:
        del node[key]
    else:
        node[key] = mutate_tree(node[key], dice)
    return node


def mutate(text, dice):
    if text.startswith("{") and dice.random() < 0.7:
        return json.dumps(
            mutate_tree(mutate_tree(json.loads(text), dice), dice)
            if dice.random() < 0.3
            else mutate_tree(json.loads(text), dice)
        )
    for _ in range(dice.randint(1, 3)):
        start = dice.randint(0, len(text))
        stop = start + dice.choice([0, 0, 1, 5, len(text)])
        text = text[:start] + dice.choice([*SCRAPS, "", text[start:stop] * 2]) + text[stop:]
    return text


def as_bytes(text):
    return text.encode(errors="surrogatepass")


def written(file, data):
    file.unlink(missing_ok=True)
    file.write_bytes(data)
    return file


def read_weights(text, file):
    header = as_bytes(text)
    return map_safetensors(written(file, len(header).to_bytes(8, "little") + header + WEIGHTS[HEADER_END:])), layers_in(
        file
    )


def word_prompt(text, _):
    worded = format_prompt(text), format_prompt(text, with_image=True)
    assert left_out_of(text) or all(word in worded[0] for word in re.findall("lighthouse|oilskin|gulls", text))
    return [wording.encode() for wording in worded]


CLUSTERS = {"version": 1, "clusters": {"home": {"address": "127.0.0.1", "port": 1, "devices": "0", "hosts": {"a": 2}}}}
PARSERS = {
    "devices": (["0,1", "cuda:0, cuda:1", "cpu:2", "auto"], lambda text, _: parse_devices(text, 4)),
    "layouts": (
        ["batch=2 ring=2 chunks=4 relay", "ulysses=2 shares=70:30", "batch=99 ring=99 ulysses=99"],
        lambda text, _: (Layout.parse(text), ParallelConfig("cpu:4", layout=text)),
    ),
    "clusters": ([json.dumps(CLUSTERS)], lambda text, file: read_cluster(written(file, as_bytes(text)), "home")),
    "magi2": ([json.loads((DATA / "prompt_format.json").read_bytes())[n]["prompt"] for n in (0, 3)], word_prompt),
    "messages": ([MESSAGE.header.decode()], lambda text, _: unpack(as_bytes(text), torch.zeros(64, dtype=torch.uint8))),
    "headers": ([WEIGHTS[8:HEADER_END].decode()], read_weights),
    "prompts": (
        [json.dumps(text_to_latent(launcher, "a")) for launcher in (None, {})],
        lambda text, _: (
            rewire(prompt_in(json.loads(text)), "auto") if len(text) < 6000 and "[" * 99 not in text else None
        ),
    ),
}
STRUCTURED = json.loads(json.loads((DATA / "prompt_format.json").read_bytes())[1]["prompt"])
del STRUCTURED["global_layer"]["camera"], STRUCTURED["dynamic_layer"]
del STRUCTURED["global_layer"]["alive_subjects_static"][0]["visual_attributes"]["height"]
PARSERS["magi2"][0].append(json.dumps(STRUCTURED))  # with a place for every word


@pytest.mark.parametrize("name", PARSERS)
@pytest.mark.release_except("devices", "layouts", "clusters", "messages", "headers")
def test_only_clean_refusals(name, tmp_path):
    (samples, parse), dice, refused = PARSERS[name], random.Random(name), 0
    tracemalloc.start()
    try:
        for _ in range(CASES):
            text, start = mutate(dice.choice(samples), dice), time.process_time()
            try:
                parse(text, tmp_path / "a.safetensors")
            except ValueError:
                refused += 1
            except Exception as error:
                pytest.fail(f"{error!r} from {text[:3000]!r}")
            assert time.process_time() - start < MOST_SECONDS, text[:3000]
            assert tracemalloc.get_traced_memory()[1] < MOST_BYTES, text[:3000]
    finally:
        tracemalloc.stop()
    assert 0 < refused < CASES
