"""Where launchers go, and `splitreel check` and `convert`. Nothing here needs a server."""

import copy
import cProfile
import json
import os
import pstats

import pytest

from prompts import graphs
from splitreel.cli.main import main
from splitreel.prompts.findings import check
from splitreel.prompts.flow import Flow
from splitreel.prompts.rewiring import rewire
from support.graphs import Graph, LtxGraph
from support.wan_graphs import WanGraph

LAUNCHER = "SplitreelLauncher"


def verdicts(prompt):
    return sorted({finding.verdict for finding in check(prompt)})


def loaders_behind(prompt, node_id):
    return {source for source, _ in Flow(prompt).upstream(node_id) if prompt[source]["class_type"] == "UNETLoader"}


@pytest.mark.parametrize("build", graphs.GRAPHS)
def test_a_graph_is_mended_with_no_launcher_too_many_and_only_once(build):
    graph, count = build()
    prompt, before = graph.prompt, copy.deepcopy(graph.prompt)
    assert "unlaunched" in verdicts(prompt)
    rewire(prompt)
    assert verdicts(prompt) == ["launched"] and len(Flow(prompt).launchers) == count
    for node_id, node in before.items():
        values = {name: value for name, value in node["inputs"].items() if not isinstance(value, list)}
        assert prompt[node_id]["inputs"] | values == prompt[node_id]["inputs"]
    assert not rewire(copy.deepcopy(prompt)).splices


def test_a_shared_vae_makes_no_branch_depend_on_the_other_model():
    prompt = graphs.two_models_share_a_vae()[0].prompt
    ends = [node_id for node_id, node in prompt.items() if node["class_type"] == "TestCall"]
    before = [loaders_behind(prompt, end) for end in ends]
    rewire(prompt)
    assert [loaders_behind(prompt, end) for end in ends] == before and before[0] != before[1]


@pytest.mark.parametrize("name", ["LTX-2/flux1-dev.safetensors", "ltx\\mine.safetensors", "multxyz.safetensors"])
def test_another_model_in_a_folder_named_for_ltx_is_left_alone(name):
    graph = Graph()
    loader = graph.CheckpointLoaderSimple(ckpt_name=name)
    text = graph.CLIPTextEncode(clip=loader[1], text="ltx.safetensors")
    sampled = graph.KSampler(model=loader, positive=text, negative=text, latent_image=graph.EmptyLatentImage(), seed=0)
    graph.VAEDecode(samples=sampled, vae=loader[2])
    assert not rewire(graph.prompt).splices and check(graph.prompt) == []


def test_a_wan_model_of_another_packs_own_type_is_left_alone_with_the_reason():
    graph = Graph()
    model = graph.WanVideoModelLoader(model="Wan2_1-T2V-14B_fp8_e4m3fn.safetensors")
    sampled = graph.WanVideoSampler(model=model, image_embeds=graph.WanVideoEmptyEmbeds(), steps=4, seed=0, cfg=1)
    graph.WanVideoDecode(samples=sampled, vae=graph.WanVideoVAELoader(model_name="Wan2_1_VAE_bf16.safetensors"))
    assert not rewire(graph.prompt).splices and verdicts(graph.prompt) == ["unsplit"]
    assert any("its pack's own type of model" in finding.text for finding in check(graph.prompt))


@pytest.mark.parametrize(("model", "launchers"), [("qwen_image_fp8.safetensors", 0), ("wan2.1_t2v_14B.safetensors", 1)])
def test_wans_vae_gets_a_launcher_only_beside_a_wan_model(model, launchers):
    graph = Graph()
    text, model = graph.CLIPTextEncode(text=""), graph.UNETLoader(unet_name=model)
    sampled = graph.KSampler(model=model, positive=text, negative=text, latent_image=graph.EmptyLatentImage(), seed=0)
    graph.VAEDecode(samples=sampled, vae=graph.VAELoader(vae_name="wan_2.1_vae.safetensors"))
    assert len(rewire(graph.prompt).added) == launchers


def test_a_missing_node_on_the_way_is_named_and_nothing_is_guessed():
    graph, _ = graphs.plain()
    del graph.prompt[graph.model.id]["class_type"]
    assert not rewire(graph.prompt).splices and "unknown" in verdicts(graph.prompt)


def test_all_findings_come_at_once():
    graph = LtxGraph("2.5")
    graph.model = graph.LTXReferenceEnable(model=graph.model)
    graph.vae = graph.SplitreelLauncher(model=graph.model)[1]
    graphs.finish(graph)
    assert verdicts(graph.prompt) == ["broken", "unlaunched", "unsplit"]


@pytest.mark.parametrize("is_before", [True, False])
def test_comfyuis_own_guidance_split_keeps_only_a_later_launcher_from_splitting(is_before):
    graph = LtxGraph("2.5")
    if is_before:
        graph.model = graph.MultiGPU_WorkUnits(model=graph.model, max_gpus=2)
    launcher = graph.SplitreelLauncher(model=graph.model, vae=graph.vae)
    graph.model, graph.vae = launcher[0], launcher[1]
    if not is_before:
        graph.model = graph.MultiGPU_WorkUnits(model=graph.model, max_gpus=2)
    graphs.finish(graph)
    assert verdicts(graph.prompt) == ["launched"] + ["unsplit"] * is_before


def test_a_chain_of_two_thousand_nodes_converts():
    graph = LtxGraph("2.5")
    for _ in range(2000):
        graph.model = graph.lora()
    graphs.finish(graph)
    assert len(rewire(graph.prompt).added) == 1


def with_text(loader="CLIPLoader", before=None):
    """Image to video, with a launcher that only the sampler and the decoder use."""
    graph = Graph()
    model, vae = graph.UNETLoader(unet_name="wan.safetensors"), graph.VAELoader(vae_name="wan_vae.safetensors")
    text = graph.CLIPTextEncode(clip=getattr(graph, loader)(type="wan"))
    start = graph.WanImageToVideo(positive=text, vae=vae, start_image=graph.LoadImage())
    launcher = graph.SplitreelLauncher(model=before(graph, model, text) if before else model, vae=vae)
    graph.VAEDecode(samples=graph.KSampler(model=launcher, positive=start, latent_image=start[2]), vae=launcher[1])
    return graph.prompt, graph.prompt[text.id]["inputs"], graph.prompt[start.id]["inputs"], launcher


def test_the_text_encoder_and_the_vaes_encoding_join_the_models_launcher():
    prompt, text, start, launcher = with_text()
    assert verdicts(prompt) == ["launched", "optional"] and not any(finding.is_fault for finding in check(prompt))
    assert not rewire(prompt).added and verdicts(prompt) == ["launched"]
    assert (text["clip"], start["vae"]) == (launcher[2], launcher[1])


def test_a_text_encoder_that_workers_cannot_build_is_left_and_one_that_feeds_the_model_gets_its_own_launcher():
    assert [splice.socket for splice in rewire(with_text("CLIPLoaderGGUF")[0]).splices] == ["vae"]
    prompt, text, *_ = with_text(before=lambda graph, model, text: graph.WanVideoNAG(model=model, conditioning=text))
    (added,) = rewire(prompt).added
    assert text["clip"] == [added, 2] and verdicts(prompt) == ["launched"]


def merged_loaders(count):
    graph = Graph()
    text, latent = graph.WanImageToVideo(), graph.EmptyLatentImage()
    model = graph.UNETLoader(unet_name="wan.safetensors")
    for number in range(count):
        model = graph.ModelMergeSimple(model1=model, model2=graph.UNETLoader(unet_name=f"wan-{number}.safetensors"))
    for _ in range(count):
        graph.KSampler(model=model, positive=text, latent_image=latent, seed=0)
    return graph.prompt


def chained_branches(count):
    graph = Graph()
    latent = graph.EmptyLatentImage()
    for _ in range(count):
        loader = graph.CheckpointLoaderSimple(ckpt_name="ltx.safetensors")
        text = graph.CLIPTextEncode(clip=loader[1])
        latent = graph.KSampler(model=loader, positive=text, latent_image=latent, seed=0)
        graph.VAEDecode(samples=latent, vae=loader[2])
    return graph.prompt


def mixed_latents(count):
    graph = Graph()
    model, vae = graph.UNETLoader(unet_name="ltx.safetensors"), graph.VAELoader(vae_name="ltx.safetensors")
    latent = graph.EmptyLatentImage()
    for _ in range(count):
        latent = graph.LatentAdd(samples1=latent, samples2=graph.KSampler(model=model, positive=graph.Text()))
    for _ in range(count):
        graph.VAEDecode(samples=latent, vae=vae)
    return graph.prompt


def calls_made_by(function, prompt):
    """A measure of time that no other program can disturb."""
    with cProfile.Profile() as profile:
        function(prompt)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("function", [check, rewire])
@pytest.mark.parametrize("build", [merged_loaders, chained_branches, mixed_latents])
def test_the_work_grows_in_proportion_to_the_prompt(build, function):
    assert calls_made_by(function, build(200)) < 4.2 * calls_made_by(function, build(50))


def test_every_merged_loader_is_launched_and_each_sampler_names_only_a_few():
    prompt = merged_loaders(20)
    assert len(check(prompt)) == 20 * 4
    assert len(rewire(prompt).added) == 21 and verdicts(prompt) == ["launched"]


def test_several_launchers_get_titles_that_tell_them_apart():
    prompt = WanGraph("experts", None, "kept").prompt
    titles = [prompt[each]["_meta"]["title"] for each in rewire(prompt).added]
    assert titles == ["Splitreel Launcher (high)", "Splitreel Launcher (low)"]


CLEAN = json.dumps(graphs.plain()[0].prompt, indent=1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        b'{"prompt": %s, "number": 1}' % CLEAN.encode(),
    ],
    ids=["byte-order mark", "PowerShell", "Windows line ends", "wrapped"],
)
def test_a_file_as_people_save_it_converts_like_a_clean_one(content, tmp_path, capsys):
    file, expected = tmp_path / "prompt.json", json.loads(CLEAN)
    file.write_bytes(content)
    rewire(expected, "0,7")
    assert main(["check", str(file), "--json"]) == 1 and not json.loads(capsys.readouterr().out)["passed"]
    assert main(["convert", str(file), "--devices", "0,7", "--output", str(file)]) == 0
    converted = json.loads(file.read_bytes())
    assert converted in (expected, {"prompt": expected, "number": 1})
    assert main(["convert", str(file)]) == 0 and capsys.readouterr().out == file.read_text()
    assert main(["check", str(file)]) == 0


def test_the_output_keeps_its_mode_its_links_and_its_kind(tmp_path):
    file, new, soft, hard, pipe = (tmp_path / name for name in ("file", "new", "soft", "hard", "pipe"))

    def convert(output):
        file.write_text(CLEAN)
        assert main(["convert", str(file), "--output", str(output)]) == 0

    file.touch(0o600)
    soft.symlink_to(file)
    for output in (new, file, soft):
        convert(output)
        assert output.stat().st_mode & 0o777 == 0o600 and LAUNCHER in output.read_text()
    assert soft.is_symlink() and LAUNCHER in file.read_text()
    hard.hardlink_to(file)
    convert(hard)
    assert LAUNCHER in file.read_text()
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        convert(pipe)
        assert reader.read() == new.read_text() and pipe.is_fifo()


def node(**inputs):
    return {"class_type": "Some", "inputs": inputs}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"nodes": [], "links": []}', "editor's format. In ComfyUI"),
        (CLEAN[:-5], "not JSON"),
        ("[]", "not a prompt"),
        ('{"1": {"class_type": "Some"}}', 'entry "1" is not a node'),
        (json.dumps({"1": node(a=["2", 0]), "2": node(a=["1", 0])}), "form a cycle"),
        ("[" * 100_000, "levels deep"),
        (json.dumps({"1": node(a=json.loads("[" * 70 + "]" * 70))}), "levels deep"),
        (json.dumps(dict.fromkeys(map(str, range(10_001)), node())), "the limit is 10000"),
        (" " * (33 << 20), "larger than 32 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_prompt_gets_the_cause_and_no_output(content, cause, tmp_path, capsys):
    (tmp_path / "in.json").write_text(content)
    for words in (["check"], ["convert", "--output", str(tmp_path / "out.json")]):
        assert main([*words, str(tmp_path / "in.json")]) == 2 and cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.json"]


def test_a_title_cannot_write_to_the_terminal(tmp_path, capsys):
    graph, _ = graphs.plain()
    graph.prompt[graph.model.id]["_meta"] = {"title": "\x1b[2Jmine"}
    (tmp_path / "prompt.json").write_text(json.dumps(graph.prompt))
    assert main(["check", str(tmp_path / "prompt.json")]) == 1 and '" [2Jmine"' in capsys.readouterr().out
