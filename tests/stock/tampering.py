"""Random changes to a loaded model. Runs inside ComfyUI."""

import random
import sys
from contextlib import ExitStack

import torch
from stock import calls

from splitreel.comfyui.caller.fallback import Fallback
from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.parallel.hooks import replaced
from splitreel.workers.caller.config import ParallelConfig
from support.in_server import difference, load_model


def _attribute(choose, network, _called, undo):
    numbers = [
        (path, module, name, value)
        for path, module in network.named_modules()
        for name, value in vars(module).items()
        if type(value) in (bool, int, float) and not name.startswith("_")
    ]
    name = choose(sorted({name for _, _, name, _ in numbers}))  # or nearly every choice would be a layer's width
    path, module, _, value = choose([each for each in numbers if each[2] == name])
    undo.enter_context(replaced(module, name, not value if type(value) is bool else type(value)(2 * value + 1)))
    return f"{path}.{name}"


def _weight_value(choose, network, _called, undo):
    name, weight = choose(list(network.named_parameters()))
    values = weight.data.view(-1)
    index = choose(range(len(values)))
    undo.callback(values.__setitem__, index, values[index].item())
    values[index] += 3
    return f"{name}[{index}]"


def _submodule(choose, network, _called, undo):
    path, module = choose(list(network.named_modules())[1:])
    owner, name = network.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]
    twins = [each for each in network.modules() if type(each) is type(module) and each is not module]
    undo.callback(owner._modules.update, {name: module})
    owner._modules[name] = choose([torch.nn.Identity(), *twins[:1]])
    return path


def _function(choose, _network, called, undo):
    """Any that a call really runs, as a profiler has seen it."""
    owner, name = choose(called)
    function = getattr(owner, name)

    def scaled(*args, **kwargs):
        result = function(*args, **kwargs)
        return 0.9 * result if isinstance(result, torch.Tensor) and result.is_floating_point() else result

    undo.enter_context(replaced(owner, name, scaled))
    return f"{owner.__name__}.{name}"


def _functions_called(run):
    found = set()

    def note(frame, event, builtin):
        module, name = sys.modules.get(frame.f_globals.get("__name__")), frame.f_code.co_name
        if event == "c_call":
            homes = (torch.Tensor, torch, torch.nn.functional)
            is_method = isinstance(getattr(builtin, "__self__", None), torch.Tensor)
            if (
                module
                and module.__name__.startswith("comfy.ldm")
                and callable(vars(torch._C.TensorBase).get(builtin.__name__))
            ):
                found.update([(torch.Tensor, builtin.__name__)] * is_method)
            found.update((home, builtin.__name__) for home in homes[1:] if vars(home).get(builtin.__name__) is builtin)
        elif (
            event == "call" and module and module.__name__.startswith(("comfy.ldm", "comfy.ops", "torch.nn.functional"))
        ):
            owner = type(frame.f_locals["self"]) if "self" in frame.f_locals else module
            if getattr(getattr(owner, name, None), "__code__", None) is frame.f_code:
                found.add((owner, name))

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return sorted(found, key=lambda each: (each[0].__name__, each[1]))


def random_changes(seed, count):
    """For each change that stock survives: what it was, how far it moves stock, and the launched model's error."""
    stock, choose = load_model("2.5"), random.Random(seed).choice
    launched = launch_model(stock, ParallelConfig("cpu:2", layout="ulysses"), _Quiet("unsplit"))
    network = stock.model.diffusion_model
    call = calls.make_call(network, "i2v", batch=1)
    unchanged, results = calls.run(stock, call), []
    called = _functions_called(lambda: network(**call))
    for index in range(count):
        with ExitStack() as undo:
            change = (_attribute, _weight_value, _submodule, _function)[index % 4]
            what = change(choose, network, called, undo)
            try:
                expected = calls.run(stock, call)
                effect = difference(expected, unchanged)["absolute"]
            except Exception:
                continue
            got = calls.run(launched, call)
        results.append([change.__name__, what, effect, difference(got, expected)["absolute"]])
    calls.run(launched, call)
    return results, launched.dispatcher.is_unsplit


class _Quiet(Fallback):
    def report(self, work, causes, look=None):
        pass
