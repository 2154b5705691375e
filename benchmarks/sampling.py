"""ComfyUI's sampler on a tiny LTX-2.5, with and without the launcher."""

from __future__ import annotations

from functools import partial

from ..comfyui.shared import installation
from .harness import Contender, Row, Settings, race

# Name, size, CFG, steps, and the layouts to try beside auto. A size's tokens are width/32 x height/32 x (frames+7)/8.
_JOBS = [
    ("long", (1024, 768, 121), 1.0, 2, ("ulysses", "ring")),
    ("guided", (1024, 768, 121), 4.0, 2, ()),
    ("medium", (512, 384, 49), 1.0, 8, ()),
    ("short", (128, 128, 9), 1.0, 16, ()),
]
# On a GPU the tiny model would time nothing but the launching of kernels. This is the released width, 4 blocks deep.
_GPU_BLOCKS = 4


def run(settings: Settings) -> list[Row]:
    found = installation.find_installation()
    assert found is not None
    # On a CPU, ComfyUI's default attention is far slower than torch's, which would flatter the workers.
    installation.start(found.root, settings.device, {"use_pytorch_cross_attention": True})
    from ..comfyui.caller.model_proxy import launch_model
    from ..comfyui.families.ltx import tiny as ltx_tiny
    from . import ltx_sampling

    changes = ltx_tiny.FULL_SIZE | {"num_layers": _GPU_BLOCKS, "connector_num_layers": 1}
    stock = ltx_sampling.load(settings.folder, **(changes if settings.device.type == "cuda" else {}))
    rows = []
    for name, size, cfg, steps, layouts in _JOBS:
        job = f"sampling, {name}: LTX-2.5 at {'x'.join(map(str, size))}, CFG {cfg:g}, {steps} step(s)"
        if not settings.wants(job):
            continue
        configs = {"1 worker": settings.one_worker()} if cfg == 1 and not settings.throttle else {}
        for layout in ("auto", *layouts):
            configs[f"{settings.workers} workers, {layout}"] = settings.parallel_config(layout=layout)
        sample = partial(ltx_sampling.sample, size=size, cfg=cfg, steps=steps)
        contenders = [Contender(label, partial(sample, launch_model(stock, p)), p) for label, p in configs.items()]
        baseline = Contender("stock ComfyUI", partial(sample, stock))
        rows += race(settings, job, baseline, *contenders, short=name == "short")
    return rows
