"""Every family's VAE against its launched twin, in both directions. Runs inside ComfyUI."""

import copy
import functools
import json
from pathlib import Path

import comfy.model_management
import folder_paths
import psutil
import torch
from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE
from comfy.quant_ops import QuantizedTensor
from decode import stock_vaes
from decode.stock_vaes import launched
from safetensors.torch import load_file, save_file
from stock import wan_calls

from splitreel.benchmarks import h3_vae_files, ltx_files
from splitreel.comfyui.caller.fallback import Fallback
from splitreel.comfyui.shared import loaders
from splitreel.parallel.hooks import replaced
from splitreel.parallel.weights.checkpoint import read_header
from splitreel.workers.caller.config import ParallelConfig
from support.in_server import difference


@functools.cache
def load(name):
    if name.startswith("wan"):
        wan_calls.write_files()
        return ltx_files.load_vae(wan_calls.path_of(name.removeprefix("wan "), "vae"))
    if not name.startswith("h3"):
        return stock_vaes.load(name)
    path = Path(folder_paths.models_dir, "vae", f"round-trip-{name}.safetensors")
    h3_vae_files.write_vae(path.with_suffix(".plain"))
    weights = load_file(path.with_suffix(".plain"))
    for key in [key for key in weights if name == "h3-int8" and key.endswith(("w1.weight", "w2.weight"))]:
        quantised = QuantizedTensor.from_float(weights[key], "TensorWiseINT8Layout")
        weights |= quantised.state_dict(key)
        settings = json.dumps({"format": "int8_tensorwise"}).encode()
        weights[key.replace(".weight", ".comfy_quant")] = torch.tensor(list(settings), dtype=torch.uint8)
    save_file(weights, path, read_header(path.with_suffix(".plain")).metadata)
    h3_vae_files.fit()
    with replaced(comfy.model_management, "vae_dtype", lambda *_, **__: getattr(torch, _DTYPES.get(name, "float32"))):
        return ltx_files.load_vae(path)


_DTYPES = {"h3-int8": "float16", "h3-half": "float16"}


def twin(name, vae, count, **strain):
    if name.startswith("h3"):
        h3_vae_files.fit(ParallelConfig(f"cpu:{count}"))
    elif name == "wan 2.2":
        wan_calls.narrow_workers(f"cpu:{count}")
    return launched(vae, count, **strain)


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def compare(name, method, shape, counts, options=None, **strain):
    """`shape` is a latent's [batch, frames, height, width], or that of pixels without their channels."""
    vae, work, results = copy.copy(load(name)), method.removesuffix("_tiled"), []
    vae.crop_input &= len(shape) == 3  # in a batch of videos, ComfyUI would crop the frames like a side
    volume = noise(*shape, 3) if work == "encode" else 2 * noise(*shape, vae.latent_channels).movedim(-1, 1) - 1
    expected = getattr(vae, method)(volume, **options or {})
    for count in counts:
        proxy = twin(name, vae, count, **strain)
        proxy.handle.executor.notes.pop(work, None)
        output = getattr(proxy, method)(volume, **options or {})
        assert (output.shape, output.dtype) == (expected.shape, expected.dtype) and expected.std() > 0.01
        results.append([difference(output, expected)["absolute"], proxy.handle.executor.notes.get(work, "here")])
    return results


def own_process_input(method, options):
    """The error, and how often each side called it."""
    vae, calls = copy.copy(load("2.3")), []
    vae.process_input = lambda image: calls.append(image.shape) or image - image.mean()
    ours = getattr(launched(vae, 2), method)(noise(9, 64, 160, 3), **options)
    count = len(calls)
    return (
        difference(ours, getattr(vae, method)(noise(9, 64, 160, 3), **options))["absolute"],
        count,
        len(calls) - count,
    )


def odd_tiles():
    vae, options = load("wan 2.1"), {"tile_x": 28, "tile_y": 28, "overlap": 8}
    proxy = launched(vae, 2)
    proxy.fallback = Fallback("unsplit")
    return torch.equal(*(each.encode_tiled(noise(5, 24, 48, 3), **options).nan_to_num() for each in (proxy, vae)))


def frames_in_place(name, count, **strain):
    """The file behind the video that a decode returns, and the values that came in messages."""
    vae, pieces = load(name), []
    proxy = twin(name, vae, count, **strain)
    stream = proxy.handle.stream

    def watch(*args, **kwargs):
        for rank, (index, piece) in stream(*args, **kwargs):
            pieces.append(piece.numel())
            yield rank, (index, piece)

    with replaced(proxy.handle, "stream", watch):
        video = proxy.decode(noise(2, vae.latent_channels, 1, 2, 3))
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= video.data_ptr() < stop:
            return line.split(maxsplit=5)[-1], pieces


def memory_of_released_h3():
    """The bytes that building it the workers' way writes to, and those of its weights."""
    before = psutil.Process().memory_info().rss
    with loaders.mapping_vae(torch.float16):
        model = MiniMaxH3VideoVAE().to(torch.float16)
    return psutil.Process().memory_info().rss - before, sum(weight.nbytes for weight in model.parameters())
