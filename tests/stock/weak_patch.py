"""A patch that stays in the network and refers to it weakly, as BFSNodes' do. Runs inside ComfyUI."""

import gc
import weakref

import comfy.model_management
from stock.calls import make_call, run

from splitreel.comfyui.caller.fallback import Fallback
from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.workers.caller.config import ParallelConfig
from support.in_server import difference, load_model


def outlives_the_launcher():
    """The error of the loader's own model against the launched one, once a weakly bound patch's launcher is gone."""
    stock = load_model("2.5")
    launched = launch_model(stock, ParallelConfig("cpu:2"), Fallback("unsplit"))
    call, network = make_call(stock.model.diffusion_model, "plain"), launched.model.diffusion_model
    reference, prepare, dispatcher = (
        weakref.ref(network),
        type(network)._prepare_timestep,
        weakref.ref(launched.dispatcher),
    )
    network._prepare_timestep = lambda timestep, *args, **kwargs: prepare(reference(), timestep * 0.5, *args, **kwargs)
    expected = run(launched, call)
    comfy.model_management.unload_all_models()
    del launched, network
    gc.collect()
    return {"error": difference(run(stock, call), expected)["absolute"], "keeps_link": dispatcher() is not None}
