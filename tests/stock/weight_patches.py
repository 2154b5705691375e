"""Every type of patch that ComfyUI reads from a LoRA file, on every weight that takes it. Runs inside ComfyUI."""

import comfy.hooks
import comfy.sd
import torch
from stock.calls import loaded, make_call, run

from splitreel.comfyui.caller.model_proxy import launch_model
from splitreel.parallel.packet import map_leaves
from splitreel.workers.caller.config import ParallelConfig
from support.in_server import difference, load_model


def noise(*shape):
    return 0.1 * torch.randn(shape)


def factors(rows, columns, up="lora_up.weight", down="lora_down.weight"):
    return {up: noise(rows, 2), down: noise(2, columns)}


# By type: a file's tensors for a linear layer of so many rows and columns.
FOR_LAYERS = {
    "lora": lambda r, c: factors(r, c) | {"alpha": torch.tensor(3.0)},
    "dora": lambda r, c: factors(r, c) | {"dora_scale": 1 + noise(r, 1)},
    "loha": lambda r, c: {k: 3 * v for n in "12" for k, v in factors(r, c, f"hada_w{n}_a", f"hada_w{n}_b").items()},
    "lokr": lambda r, c: {"lokr_w1": noise(2, 2), "lokr_w2": noise(r // 2, c // 2)},
    "glora": lambda r, c: factors(c, c, "a1.weight", "a2.weight") | factors(r, c, "b1.weight", "b2.weight"),
    "oft": lambda r, c: {"oft_blocks": noise(r // 2, 2, 2), "alpha": torch.tensor(0.0)},
    "boft": lambda r, c: {"oft_blocks": noise(1, r // 2, 2, 2), "alpha": torch.tensor(0.0)},
}
# Likewise for any weight: those of norms, biases, and the tables of the blocks and of the network itself.
FOR_ANY = {"diff": lambda weight: 0.2 * noise(*weight.shape), "set_weight": lambda weight: weight * 0.9}


def files_for(network):
    torch.manual_seed(0)
    weights = {f"diffusion_model.{name}": weight for name, weight in network.state_dict().items()}
    layers = {name[:-7]: w.shape for name, w in weights.items() if name.endswith(".weight") and w.ndim == 2}
    for kind, make in FOR_LAYERS.items():
        yield kind, {f"{name}.{key}": value for name, shape in layers.items() for key, value in make(*shape).items()}
    for kind, make in FOR_ANY.items():
        yield kind, {f"{name.removesuffix('.weight')}.{kind}": make(weight) for name, weight in weights.items()}


def run_hooked(model, file, call):
    """Unlike Load LoRA, a hook on the conditioning reaches the tables too."""
    model, hooks = model.clone(), comfy.hooks.create_hook_lora(file, 1.0, 0.0)
    model.register_all_hook_patches(
        hooks, comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model), {}, comfy.hooks.HookGroup()
    )
    network = loaded(model)
    model.patch_hooks(hooks)
    try:
        return network(**map_leaves(call, lambda leaf: leaf))
    finally:
        model.patch_hooks(None)


def compare(name, parallel_config):
    stock = load_model(name)
    launched, network = launch_model(stock, ParallelConfig(**parallel_config)), stock.model.diffusion_model
    call, files = make_call(network, "plain"), dict(files_for(network))
    plain, errors, effects = run(stock, call), {}, {}
    for kind, file in files.items():
        ours, theirs = (run(comfy.sd.load_lora_for_models(m, None, file, 0.8, 0)[0], call) for m in (launched, stock))
        errors[kind], effects[kind] = difference(ours, theirs), difference(theirs, plain)
    ours, theirs = (run_hooked(model, files["diff"], call) for model in (launched, stock))
    errors["hook"], effects["hook"] = difference(ours, theirs), difference(theirs, plain)
    return {"errors": errors, "effects": effects}
