"""Adding the folder `families/toy` to the pack's own. Runs inside ComfyUI, and inside its workers."""

from pathlib import Path

from splitreel.comfyui import families
from splitreel.workers.worker.context import ModelRunner


class Adder(ModelRunner):
    def add(self, ctx):
        families.__path__.append(str(Path(__file__).with_name("families")))
        families.modules.cache_clear()


def compare(parallel_config):
    import comfy.sd
    import folder_paths
    from safetensors.torch import save_file
    from stock.calls import run

    from splitreel.comfyui.caller.model_proxy import launch_model
    from splitreel.workers.caller.config import ParallelConfig
    from splitreel.workers.caller.model_handle import ModelHandle
    from support.in_server import difference

    config = ParallelConfig(**parallel_config)
    Adder(None, None).add(None)
    ModelHandle(config, "tests.stock.new_family:Adder", None).call("add")
    toy = next(module for module in families.modules("transformer") if ".toy." in module.__name__)
    path = str(Path(folder_paths.models_dir, "diffusion_models", "toy.safetensors"))
    save_file(toy.tiny_network().state_dict(), path)
    stock = comfy.sd.load_diffusion_model(path)
    launched, call = launch_model(stock, config), toy.Toy(stock.model.diffusion_model).small_call({}, 4)
    run(launched, call)  # this one makes the start-up comparison too
    error = difference(run(launched, call), run(stock, call))
    return error["absolute"], launched.dispatcher.handle.costs[0]["collectives"]
