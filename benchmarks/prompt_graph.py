"""Building the API prompt of one round of a whole-prompt job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Link = list[Any]  # a node's id, and the number of one of its outputs
_WORDS = "a red fox runs over the ice at dawn and the light is low in the cold air"


def output(link: Link, number: int) -> Link:
    """Another output of the same node."""
    return [link[0], number]


class Graph:
    """`graph.SomeNode(input=...)` adds a node to the present `stage`, and gives its first output."""

    def __init__(self, number: int, devices: str | None, is_small: bool) -> None:
        """Each round's `number` gives another text, image and seed. `devices` is None for stock ComfyUI."""
        self.number, self.is_small, self.devices = number, is_small, devices
        self.prompt: dict[str, Any] = {}
        self.stages: dict[str, str] = {}  # by node id
        self.stage = ""

    def __getattr__(self, class_type: str) -> Callable[..., Link]:
        def add(**inputs: Any) -> Link:
            node_id = str(len(self.prompt) + 1)
            self.prompt[node_id], self.stages[node_id] = {"class_type": class_type, "inputs": inputs}, self.stage
            return [node_id, 0]

        return add

    def launched(self, **inputs: Link) -> list[Link]:
        """Any of `model`, `vae` and `clip`: behind a launcher, or for stock ComfyUI as they are."""
        if self.devices is None:
            return list(inputs.values())
        launcher = self.SplitreelLauncher(devices=self.devices, **inputs)
        return [output(launcher, ("model", "vae", "clip").index(name)) for name in inputs]

    def text(self, tokens: int) -> str:
        """This round's, of somewhat fewer than so many tokens."""
        return " ".join([str(self.number), *(_WORDS.split() * tokens)[: tokens * 3 // 4]])

    def image(self) -> Link:
        return self.LoadImage(image=f"{self.number}.png")
