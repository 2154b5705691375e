"""ComfyUI's flags on their way to a worker. Runs inside ComfyUI, and on that worker."""

from contextlib import ExitStack

from splitreel.comfyui.shared import installation
from splitreel.parallel.hooks import replaced
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.model_handle import ModelHandle
from splitreel.workers.worker.context import ModelRunner


class FlagReader(ModelRunner):
    def __init__(self, ctx, source):
        installation.enter(ctx, source)

    def read(self, ctx, names):
        import torch
        from comfy.cli_args import args

        values = {name: getattr(args, name) for name in names}
        return values | {"fast": sorted(each.value for each in args.fast)}, torch.are_deterministic_algorithms_enabled()


def names():
    from comfy.cli_args import args

    return sorted(vars(args))


def described(values):
    from comfy.cli_args import PerformanceFeature, args

    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(replaced(args, name, set(map(PerformanceFeature, value)) if name == "fast" else value))
        return installation.describe()


def on_a_new_worker(values):
    handle = ModelHandle(ParallelConfig("cpu:1"), "tests.stock.flags:FlagReader", described(values))
    handle.executor.stop()
    try:
        return handle.call("read", {"names": list(values)})[0]
    finally:
        handle.executor.stop()


def weights_under_novram():
    from comfy.cli_args import args

    handles = [ModelHandle(ParallelConfig("cpu:2", each), "tests.core.runners:Probe", {}) for each in ("auto", "shard")]
    with replaced(args, "novram", True):
        return [handle.call("weights_mode")[0] for handle in handles]


def disable_smart_memory(is_on):
    import comfy.model_management as mm

    mm.DISABLE_SMART_MEMORY = is_on


def gives_way_to_measured_kernels():
    """ComfyUI's torch attention: as its default, by its flag, and by a node. And its sub-quadratic default."""
    from comfy.cli_args import args
    from comfy.ldm.modules import attention

    from splitreel.comfyui.worker.kernels import ComfyKernel

    by_flag = ComfyKernel(None).is_default
    with replaced(args, "use_pytorch_cross_attention", False):
        by_default, by_node = ComfyKernel(None).is_default, ComfyKernel("pytorch").is_default
        with replaced(attention, "optimized_attention", attention.attention_sub_quad):
            return [by_default, by_flag, by_node, ComfyKernel(None).is_default]
