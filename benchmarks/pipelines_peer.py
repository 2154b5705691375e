"""One rank of cache-dit's Ulysses: pipelines_peer.py TRANSFORMER_FOLDER RANK WORLD_SIZE DEVICE.

Each line of input orders one forward, and is answered with an empty line. "load" also reads new arguments from beside
the folder, and leaves the result there.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path


def _main(part: Path, rank: int, world_size: int, device_name: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # cache-dit logs to standard output

    import cache_dit
    import diffusers
    import torch

    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        (part.parent / "rendezvous").as_uri(),
        timedelta(minutes=10),
        world_size,
        rank,
    )
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = diffusers.LTX2VideoTransformer3DModel.from_pretrained(part, dtype=dtype).to(device)
    cache_dit.enable_cache(model, parallelism_config=cache_dit.ParallelismConfig(ulysses_size=world_size))

    for order in sys.stdin:
        if loading := order.strip() == "load":
            arguments = torch.load(part.parent / "arguments.pt", device, weights_only=True)
        with torch.inference_mode():
            result = [output.clone() for output in model(**arguments)]  # waits for the last gather
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        if loading and rank == 0:
            torch.save(result, part.parent / "result.pt")
        print(file=answers, flush=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
