"""ComfyUI's memory functions and its queue, beside workers. Runs inside ComfyUI."""

import hashlib
import threading
from contextlib import ExitStack

import comfy.model_management as mm
import comfy.model_patcher
import torch
from server import PromptServer
from stock import calls

from splitreel.comfyui.caller import caller_copy
from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.parallel import memory
from splitreel.parallel.hooks import replaced
from splitreel.workers.caller import executors
from splitreel.workers.caller.config import DeviceSet, ParallelConfig
from splitreel.workers.caller.executor import Executor
from support import in_server
from support.in_server import difference, load_model, tensors_of

TWO = ParallelConfig("cpu:2", layout="ulysses")
GPU = torch.device("cuda", 0)


def wrapped():
    functions = [mm.free_memory, mm.load_models_gpu, mm.unload_all_models, PromptServer.instance.prompt_queue.get]
    return ["Splitreel" in function.__code__.co_filename for function in functions]


def launched_and_run():
    model = launch_model(load_model("2.5"), TWO)
    calls.run(model, calls.make_call(model.model.diffusion_model, "plain"))
    return model


def with_our_part_broken():
    """A stock model's error against itself, and whether it leaves when asked."""

    def fail(*_, **__):
        raise ValueError("a planted fault")

    executors.executor_for(TWO.device_set())
    stock = load_model("2.5")
    call = calls.make_call(stock.model.diffusion_model, "plain")
    expected = calls.run(stock, call)
    with ExitStack() as stack:
        for owner, name in ((caller_copy, "release_for"), (executors, "free_gpu"), (executors, "release_models")):
            stack.enter_context(replaced(owner, name, fail))
        stack.enter_context(replaced(mm, "get_free_memory", lambda _, torch_free_too=False: (0, 0)))
        stack.enter_context(replaced(executors, "holds_models", fail))
        mm.free_memory(1, GPU)
    with replaced(caller_copy, "release_for", fail), replaced(executors, "release_models", fail):
        error = difference(calls.run(stock, call), expected)["absolute"]
        mm.unload_all_models()
    return error, stock in mm.loaded_models()


def shortage(is_dynamic, wanted):
    """On a card of 10 units, workers hold 5 and an idle encoder 4. Returns what each holds once `wanted` are asked for.

    With `is_dynamic`, ComfyUI leaves the encoder for later. Without, it is on Windows, and does not see the workers.
    """
    model, layer = launched_and_run(), torch.nn.Linear(4, 4)
    encoder = comfy.model_patcher.ModelPatcher(layer, torch.device("cpu"), torch.device("cpu"))
    unit, held = encoder.model_size() // 4, {"workers": 5}
    mm.load_models_gpu([encoder])
    next(entry for entry in mm.current_loaded_models if entry.model is encoder).device = GPU
    encoder.is_dynamic = lambda: is_dynamic

    def free_bytes(_device):
        return (10 - held["workers"]) * unit - encoder.loaded_size()

    def as_comfyui_sees_it(device, torch_free_too=False):
        free = free_bytes(device) + (0 if is_dynamic else held["workers"] * unit)
        return (free, 0) if torch_free_too else free

    with (
        replaced(DeviceSet, "gpus", [0]),
        replaced(memory, "free_bytes", free_bytes),
        replaced(mm, "get_free_memory", as_comfyui_sees_it),
        replaced(Executor, "offload", lambda *_: held.update(workers=0)),
    ):
        assert model.dispatcher.handle.is_loaded
        mm.free_memory(wanted * unit, GPU, for_dynamic=is_dynamic)
    del encoder.is_dynamic
    return [held["workers"], encoder.loaded_size() // unit]


def free_just_after_the_flags_are_read():
    """Once this prompt has ended, as a /free does that comes while the prompt thread collects garbage."""
    launched_and_run()
    assert executors.executor_for(TWO.device_set()).status()["models"]
    queue = PromptServer.instance.prompt_queue
    get = queue.get

    def late_get(timeout=None):
        """The prompt thread's longest sleep is the one that nothing else would end."""
        queue.get = get
        sender = threading.Thread(target=queue.set_flag, args=("unload_models", True))
        sender.start()
        sender.join()
        return get(timeout=1000.0)

    queue.get = late_get


def reserved_by_flags():
    """What each worker leaves free, with --reserve-vram 3 and with --vram-headroom 2 too."""
    inspector = calls.ModelHandle(TWO, "tests.core.runners:Probe", {})
    with replaced(mm, "EXTRA_RESERVED_VRAM", 3 << 30):
        first = inspector.call("reserve")
        with replaced(mm.args, "vram_headroom", 2.0):
            return first, inspector.call("reserve")


def digest_of_kept(name):
    return [hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in tensors_of(in_server._kept[name])]
