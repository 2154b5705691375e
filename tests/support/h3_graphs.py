"""API prompts of stock MiniMax H3 graphs on the tiny checkpoints."""

from support.graphs import Graph, error


def h3_file(name):
    return f"h3-{name}.safetensors"


def shrink(node, name="curves"):
    """Give a node of an H3 template tiny files and a tiny size. The files come from `h3_templates.prepare`."""
    kind, inputs = node["class_type"], node["inputs"]
    if kind == "CLIPLoader" or "audio" in inputs.get("vae_name", ""):
        function = "stock.h3_templates:" + ("clip" if kind == "CLIPLoader" else "audio_vae")
        node.update(class_type="TestMake", inputs={"function": function, "arguments": "{}"})
    tiny = {"unet_name": h3_file(name), "lora_name": h3_file(f"{name}-lora"), "vae_name": h3_file("video")}
    tiny |= {"image": "h3.png", "width": 96, "height": 64, "length": 5, "prompt": "a fox", "value": "a fox"}
    inputs |= {key: tiny[key] for key, value in inputs.items() if key in tiny and type(value) is type(tiny[key])}


def sampling(launcher, keep, changes, name="full", loader=None, seed=1, steps=4):
    """From the loader to the latent. `changes` apply to the model behind its launcher."""
    graph = Graph()
    graph.model = loader(graph) if loader else graph.UNETLoader(unet_name=h3_file(name), weight_dtype="default")
    if launcher is not None:
        graph.model = graph.SplitreelLauncher(model=graph.model, **launcher)
    for change in changes:
        graph.model = change(graph)
    latent = graph.SamplerCustomAdvanced(
        noise=graph.RandomNoise(noise_seed=seed),
        guider=graph.BasicGuider(model=graph.model, conditioning=graph.make("stock.h3_calls:conditioning")),
        sampler=graph.KSamplerSelect(sampler_name="res_multistep"),
        sigmas=graph.BasicScheduler(model=graph.model, scheduler="simple", steps=steps, denoise=1.0),
        latent_image=graph.EmptyMiniMaxH3LatentAV(width=160, height=96, length=5),
    )
    graph.keep(latent, keep)
    return graph.prompt


def assert_as_stock(server, launcher, changes, limit=1e-4, **options):
    """Returns the launcher's notices."""
    server.call("stock.h3_calls:write_files")
    server.run(sampling(None, "stock", changes, **options))
    server.wait(prompt_id := server.queue(sampling(launcher, "launched", changes, **options)))
    assert error(server, "launched", "stock") <= limit
    return server.notices(prompt_id)
