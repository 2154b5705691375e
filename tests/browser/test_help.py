"""Tooltips, search aliases and help pages, and the links in the manual."""

import re
from urllib.parse import unquote

import pytest

from browser.front_end import PACK_NAME
from support.comfy_server import PACK


@pytest.mark.comfyui
@pytest.mark.release
def test_every_node_explains_itself(comfy):
    ours = {name: node for name, node in comfy.get("/object_info").items() if name.startswith("Splitreel")}
    assert ours.keys() == {path.stem for path in (PACK / "web/docs").iterdir()}
    for name, node in ours.items():
        page = comfy.get(f"/extensions/{PACK_NAME}/docs/{name}.md").decode()
        assert node["description"] and node["search_aliases"] and all(node["output_tooltips"]), name
        for input_name, (_, options) in {**node["input"]["required"], **node["input"].get("optional", {})}.items():
            assert options.get("tooltip"), f"{name} has no tooltip on {input_name}"
            assert f"`{input_name}`" in page, f"{name}'s help page leaves out {input_name}"


@pytest.mark.parametrize("page", [PACK / "README.md", *sorted(PACK.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / unquote(target)).exists()] == []
