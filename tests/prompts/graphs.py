"""Graphs that have misled a planner. Each gives the number of launchers that it should end with."""

from support.graphs import LtxGraph
from support.ltx_files import file_name


def finish(graph, name="first"):
    graph.keep(graph.decode(graph.sample(graph.empty())[0]), name)


def bypass_lora(graph):
    return graph.LoraLoaderBypassModelOnly(model=graph.model, lora_name=file_name("lora"), strength_model=1.0)


def plain():
    graph = LtxGraph("2.5", connect=False)
    finish(graph)
    return graph, 1


def other_model(graph):
    return graph.UNETLoader(unet_name=file_name("2.5-other"), weight_dtype="default")


def two_models_share_a_vae():
    graph, _ = plain()
    graph.model = other_model(graph)
    finish(graph, "second")
    return graph, 3


def a_switch_chooses_the_model():
    graph = LtxGraph("2.5", connect=False)
    graph.model = graph.ComfySwitchNode(switch=True, on_true=graph.model, on_false=other_model(graph))
    finish(graph)
    return graph, 3


def an_unwired_launcher():
    graph, _ = plain()
    graph.SplitreelLauncher(devices="cpu:2")
    return graph, 1


def a_launcher_whose_outputs_go_nowhere():
    graph, _ = plain()
    graph.SplitreelLauncher(model=graph.model, vae=graph.vae, devices="cpu:2")
    return graph, 1


def only_the_model_is_wired():
    graph = LtxGraph("2.5", connect=False)
    graph.model = graph.SplitreelLauncher(model=graph.lora(), devices="cpu:2")
    finish(graph)
    return graph, 1


def one_sampler_of_two():
    graph = LtxGraph("2.5", connect=False)
    graph.model = graph.lora()
    first = graph.sample(graph.empty())[0]
    graph.model = graph.SplitreelLauncher(model=graph.model, vae=graph.vae, devices="cpu:2")
    graph.vae = graph.model[1]
    graph.keep(graph.decode(graph.sample(first, start=0.5)[0]), "first")
    return graph, 1


def kj_loaders_and_a_patch_that_takes_the_vae():
    graph = LtxGraph("2.5", connect=False)
    graph.vae = graph.VAELoaderKJ(vae_name=file_name("2.5-video-vae"), device="main_device", weight_dtype="fp32")
    graph.model = graph.LTX2SamplingPreviewOverride(model=graph.model, preview_rate=8, vae=graph.vae)
    graph.model = graph.SplitreelLauncher(model=graph.model, devices="cpu:2")
    finish(graph)
    return graph, 2  # one launcher would feed its own input


def a_low_vram_loader():
    graph = LtxGraph("2.3", connect=False)
    graph.model = graph.LowVRAMCheckpointLoader(ckpt_name=file_name("2.3"), dependencies=graph.positive)
    graph.vae = graph.model[2]
    finish(graph)
    return graph, 1


def a_context_switch():
    graph = LtxGraph("2.5", connect=False)
    context = getattr(graph, "Context (rgthree)")(model=graph.model, vae=graph.vae)
    chosen = getattr(graph, "Context Switch (rgthree)")(ctx_01=getattr(graph, "Context (rgthree)")(base_ctx=context))
    graph.model, graph.vae = chosen[1], chosen[3]
    finish(graph)
    return graph, 1


GRAPHS = [
    plain,
    two_models_share_a_vae,
    a_switch_chooses_the_model,
    an_unwired_launcher,
    a_launcher_whose_outputs_go_nowhere,
    only_the_model_is_wired,
    one_sampler_of_two,
    kj_loaders_and_a_patch_that_takes_the_vae,
    a_low_vram_loader,
    a_context_switch,
]
