"""What the comparison with the workers' copy costs on a sparse LTX-2.5 of released size, in a real server."""

import statistics
import tempfile
import time
from pathlib import Path

NAME = "diffusion_models/released.safetensors"


def measure():
    """Inside ComfyUI: milliseconds by kind of check."""
    import comfy.sd
    import folder_paths
    import torch
    from stock import calls, released

    from splitreel.comfyui.caller.model_proxy import launch_model
    from splitreel.comfyui.shared.ambient import ambient_state
    from splitreel.comfyui.shared.loaders import mapping_model
    from splitreel.workers.caller.config import ParallelConfig

    released.write_sparse(NAME)
    with mapping_model():  # as dynamic VRAM maps it
        stock = comfy.sd.load_diffusion_model(str(Path(folder_paths.models_dir, NAME)), {"dtype": torch.bfloat16})
    launched = launch_model(stock, ParallelConfig("cpu:2"))
    dispatcher = launched.dispatcher
    dispatcher.handle.call("resident_bytes")

    def check(is_known, is_checked):
        dispatcher._is_known, dispatcher._is_checked = is_known, is_checked
        start = time.perf_counter()
        assert dispatcher.runs_split(dispatcher._find({}).causes if is_checked else ()) and ambient_state(
            stock.load_device
        )
        return 1000 * (time.perf_counter() - start)

    calls.loaded(launched)
    times = {"once for each launcher": [check(True, False)], "once more, after an unknown node": [check(False, False)]}
    for nodes, is_known in [("stock and listed nodes", True), ("after an unknown node", False)]:
        times[f"each sampling, {nodes}"] = [check(is_known, False) for _ in range(9)]
        times[f"each call, {nodes}"] = [check(is_known, True) for _ in range(9)]
    return times


if __name__ == "__main__":
    from support.comfy_server import ComfyServer

    with tempfile.TemporaryDirectory() as folder, ComfyServer(Path(folder)) as server:
        for what, times in server.call("bench_comparison:measure").items():
            print(f"{what}: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})")
