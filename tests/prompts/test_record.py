"""The one record of a run, as a script sees it."""

import pytest
from browser.test_twins import run_example
from prompts.graphs import bypass_lora

from support.comfy_server import PromptFailed
from support.graphs import LtxGraph, text_to_latent
from support.ltx_files import file_name

pytestmark = pytest.mark.comfyui

SPLIT = {"devices": "cpu:2", "layout": "ulysses"}


def record_of(comfy, prompt):
    comfy.wait(prompt_id := comfy.queue(prompt))
    return comfy.get(f"/history/{prompt_id}")[prompt_id]["prompt"][3].get("splitreel_run")


def test_the_history_and_the_status_say_where_each_stage_ran_and_how_long(comfy):
    graph, seed = LtxGraph("2.5", SPLIT, connect=False), comfy.fresh_seed()
    graph.frames = 1
    video, audio = graph.sample(graph.VAEEncode(pixels=graph.image(), vae=graph.vae), seed=seed)
    upscaler = graph.LatentUpscaleModelLoader(model_name=file_name("upscaler"))
    video = graph.LTXVLatentUpsampler(samples=video, upscale_model=upscaler, vae=graph.vae)
    graph.save(graph.make("browser.in_server:after", video, seconds=0.5), audio, "never compared")
    comfy.post("/free", {"free_memory": True})
    record = record_of(comfy, graph.prompt)
    stages = {stage["name"]: stage for stage in record["stages"]}
    assert stages.keys() == {"VAE encode", "sampling", "upscaler", "decode", "audio decode", "other"}
    assert (record["state"], record["split"], stages["sampling"]["workers"]) == ("done", True, 2)
    assert stages["other"]["seconds"] >= 0.5 and stages["audio decode"]["workers"] < 2
    times = dict(comfy.get(f"/history/{record['prompt_id']}")[record["prompt_id"]]["status"]["messages"])
    by_comfyui = (times["execution_success"]["timestamp"] - times["execution_start"]["timestamp"]) / 1000
    assert sum(stage["seconds"] for stage in record["stages"]) == pytest.approx(by_comfyui, abs=0.3)
    assert "audio decode" in record["times"].partition("\nOn one device: ")[2]
    assert [report["devices"] for report in record["nodes"].values()] == ["cpu:2"]
    assert comfy.get("/splitreel/status")["run"] == record
    assert record_of(comfy, text_to_latent(None, "stock")) is None


def test_a_sampling_that_one_worker_does_is_not_called_split(comfy):
    record = record_of(comfy, text_to_latent(SPLIT | {"layout": "single"}, "never", seed=comfy.fresh_seed()))
    assert not record["split"] and record["times"].endswith("On one device: sampling")


def test_a_result_from_the_cache_keeps_its_notice_and_the_example_prints_it(comfy, tmp_path):
    def build(before, seed=comfy.fresh_seed()):  # noqa: B008
        graph = LtxGraph("2.5", SPLIT, before, connect=False)
        graph.keep(graph.sample(graph.empty(), seed=seed)[0], "never compared")
        return graph.prompt

    first, cached, mended = (record_of(comfy, build(each)) for each in (bypass_lora, bypass_lora, LtxGraph.lora))
    ((notice,),) = [report["notices"] for report in first["nodes"].values()]
    assert '"LoraLoaderBypassModelOnly" (ComfyUI)' in notice and not first["split"]
    assert cached["nodes"] == first["nodes"] and "sampling" not in cached["times"]
    assert mended["split"] and not any(report["notices"] for report in mended["nodes"].values())
    printed = run_example(comfy, tmp_path, build(bypass_lora)).stderr
    assert notice in printed and "Split: no. " in printed


def test_a_doubt_about_the_speeds_shows_on_the_launcher_until_steps_agree_again(comfy):
    def notices_with(doubt):
        comfy.call("support.in_server:doubt_speeds", doubt=doubt)
        record = record_of(comfy, text_to_latent(SPLIT | {"layout": "auto"}, "never", seed=comfy.fresh_seed()))
        return [report["notices"] for report in record["nodes"].values()]

    assert [notices_with("rank 1 is slow"), notices_with(None)] == [[["rank 1 is slow"]], [[]]]


def test_an_unsplit_prompt_does_not_wait_for_workers_that_are_starting(comfy):
    graph = LtxGraph("2.5", SPLIT, bypass_lora, connect=False)
    graph.keep(graph.sample(graph.empty(), seed=comfy.fresh_seed())[0], "never compared")
    comfy.call("prompts.in_server:stall_the_start", devices="cpu:2")
    try:
        comfy.run(graph.prompt, 100)
    finally:
        assert comfy.call("prompts.in_server:end_the_stall")


def test_a_fault_in_the_record_fails_no_prompt(comfy):
    comfy.call("prompts.in_server:break_the_record", is_broken=True)
    try:
        for launcher in (SPLIT, None):
            assert comfy.run(text_to_latent(launcher, "never compared", seed=comfy.fresh_seed()))
    finally:
        comfy.call("prompts.in_server:break_the_record", is_broken=False)
    assert not comfy.get("/splitreel/status")["running"]


def test_a_failed_run_has_its_record(comfy):
    graph = LtxGraph("2.5", SPLIT, connect=False)
    graph.keep(graph.make("browser.in_server:fail", graph.sample(graph.empty())[0]), "never")
    with pytest.raises(PromptFailed):
        comfy.run(graph.prompt)
    record = comfy.get("/splitreel/status")["run"]
    assert (record["state"], [report["line"] for report in record["nodes"].values()]) == ("failed", ["This run failed"])
