"""Stock VAEs against their launched twins. Runs inside ComfyUI."""

import copy
import functools
from pathlib import Path

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from decode.peaks import peak_of_tensors

from splitreel.benchmarks import ltx_files
from splitreel.comfyui.caller.fallback import Fallback
from splitreel.comfyui.caller.vae_proxy import launch_vae
from splitreel.models.decode import driver
from splitreel.models.decode.fallback import OVERLAP, plan_tiles
from splitreel.parallel.decode.schedule import Extent, Footprint, Schedule, fastest
from splitreel.parallel.hooks import replaced
from splitreel.parallel.topology import Topology
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.model_handle import ModelHandle
from support.in_server import difference
from support.ltx_files import FILES
from support.tiny_checkpoints import VAE_CONFIGS

_CONV, _DIFFUSION = VAE_CONFIGS["2.0"], VAE_CONFIGS["2.5"]
# A quarter of the tokens of the 2.5 file, so that attention on a CPU stays quick.
_COARSE = _DIFFUSION["decoder"] | {
    "patch_size": 8,
    "upsamples": [[[1, 2, 2], 1], [[2, 1, 1], 2], [[2, 1, 1], 1], [[2, 2, 2], 1]],
    "stage5_kernel": [5, 7, 7],
}
VARIANTS = {
    "coarse": ("2.5", _DIFFUSION | {"decoder": _COARSE}),
    "two-step": ("2.5", _DIFFUSION | {"decoder": _COARSE | {"default_num_inference_steps": 2}}),
    "causal": ("2.0", _CONV | {"causal_decoder": True}),
    "group-norm": (
        "2.0",
        _CONV | {"norm_layer": "group_norm", "encoder_base_channels": 32, "decoder_base_channels": 32},
    ),
    "0.9.1": ("2.0", _CONV | {"decoder_blocks": [("res_x", {"num_layers": 1, "inject_noise": True})]}),
}


@functools.cache
def load(name, dtype="float32"):
    """Through the functions behind the stock loaders."""
    import nodes

    models = Path(folder_paths.models_dir)
    file = f"vae/variant-{name}.safetensors" if name in VARIANTS else FILES[name]
    if name in VARIANTS and not (models / file).exists():
        ltx_files.write_video_vae(models / file, *VARIANTS[name])
    with replaced(comfy.model_management, "vae_dtype", lambda *_, **__: getattr(torch, dtype)):
        if file.startswith("checkpoints"):
            return comfy.sd.load_checkpoint_guess_config(str(models / file), True, False, output_model=False)[2]
        return nodes.VAELoader().load_vae(Path(file).name)[0]


def launched(vae, count, layout="ulysses", **strain):
    """With a layout other than auto, every worker takes part however small the job."""
    parallel_config = ParallelConfig(f"cpu:{count}", layout=layout)
    proxy = launch_vae(vae, parallel_config)
    if strain:
        origin = proxy.source.origin | strain
        proxy.handles["decode"] = ModelHandle(parallel_config, "tests.decode.strained:Strained", origin)
        proxy.handles["encode"] = ModelHandle(parallel_config, "tests.decode.strained:StrainedEncoder", origin)
    return proxy


def latent(shape, seed=1):
    """[batch, frames, height, width], with the strides that a sampler leaves: they change what randn_like draws."""
    return torch.randn(*shape, 128, generator=torch.Generator().manual_seed(seed)).movedim(-1, 1)


def latent_output(shape, seed=1):
    return {"samples": latent(shape, seed)}


def decode(vae, samples, tiling=None):
    torch.manual_seed(2)
    video = vae.decode_tiled(samples, **tiling) if tiling else vae.decode(samples)
    return video, torch.get_rng_state()


def compare(name, shape, counts, tiling=None, dtype="float32", **strain):
    vae, samples, results = load(name, dtype), latent(shape), []
    expected, expected_state = decode(vae, samples, tiling)
    for count in counts:
        proxy = launched(vae, count, **strain)
        video, state = decode(proxy, samples, tiling)
        facts = {"how": proxy.handle.executor.notes["decode"], "same_generator": torch.equal(state, expected_state)}
        halos = proxy.handle.costs[0]["collectives"].get("decode_border", 0)
        results.append(difference(video, expected) | facts | {"borders": halos})
    if dtype != "float32":
        rounding = difference(expected, decode(load(name), samples.to(vae.vae_dtype), tiling)[0])["relative"]
        results = [result | {"rounding": rounding} for result in results]
    return results


def with_uneven_shares(name, shape):
    """The errors of seamless decodes on workers that are said to have these speeds."""
    vae, samples, errors = load(name), latent(shape), []
    expected, _ = decode(vae, samples)
    for speeds in [(1, 0.4), (0.01, 1), (0.3, 1, 0.6), (1, 0.2, 0.5, 0.1)]:

        def schedule(layers, tiles, count, speeds=speeds):
            return Schedule.shared(layers, tiles, count, speeds)

        with replaced(driver, "all_workers", schedule):
            errors.append(difference(decode(launched(vae, len(speeds)), samples)[0], expected)["absolute"])
    return errors


def memory_share(name, shape):
    """The most that a worker's tensors take in a seamless decode on two, as a part of stock's."""
    vae, samples = load(name), latent(shape)
    proxy = launched(vae, 2, measure=True)
    proxy.decode(samples)
    with peak_of_tensors() as alone:
        vae.decode(samples)
    return max(proxy.handle.results) / alone[0]


def arrival_orders(tiling):
    """Whether the video is the same to the bit when each rank in turn lags behind."""
    videos = [decode(launched(load("2.3"), 3, slow_rank=rank), latent([1, 2, 3, 3]), tiling)[0] for rank in (0, 2)]
    return torch.equal(*videos)


def fall_back(name, shape, limit):
    """Against stock on a card that is too small for the whole video, where ComfyUI chooses tiles by its size."""
    vae, samples, small = load(name), latent(shape), latent([1, 1, 2, 2])
    proxy = launched(vae, 2, limit=limit)
    proxy.fallback = Fallback("unsplit")
    decode(launched(vae, 2), small)
    starts = proxy.handle.executor.starts

    def run_out(_module, arguments):
        if arguments[0].shape[-2:] == samples.shape[-2:]:
            raise torch.OutOfMemoryError

    card = vae.memory_used_decode(samples.shape, vae.vae_dtype) // 2
    with replaced(comfy.model_management, "get_total_memory", lambda *_, **__: card):
        video, how = decode(proxy, samples)[0], proxy.handle.executor.notes["decode"]
        with vae.first_stage_model.decoder.register_forward_pre_hook(run_out):
            expected = decode(vae, samples)[0]
    untiled = difference(video, decode(vae, samples)[0])["absolute"]
    afterwards = difference(decode(proxy, small)[0], decode(vae, small)[0])["absolute"]
    facts = {
        "how": how,
        "untiled": untiled,
        "restarts": proxy.handle.executor.starts - starts,
        "afterwards": afterwards,
    }
    return difference(video, expected) | facts


def repeated(name, shape, count, short):
    """Decodes one size: twice, then with the ranks in `short` out of memory, then again. Streams through time."""
    vae, samples, facts = load(name), latent(shape), []
    proxy = launched(vae, count, chunk_bytes=30_001)
    proxy.fallback = Fallback("unsplit")
    expected = decode(vae, samples)[0]
    for ranks in [], [], short, []:
        proxy.handle.call("run_short", {"ranks": ranks})
        error = difference(decode(proxy, samples)[0], expected)["absolute"]
        counts = proxy.handle.costs[0]["collectives"]
        facts.append([error, counts.get("decode_border", 0), counts.get("numbers", 0), proxy.handle.executor.starts])
    return facts


def workers_chosen(name, sizes):
    """Of two CPU cores, for latents of (height, width) and so many frames."""
    layers, cores = launched(load(name), 2).coder("decode").layers, Topology(1e11, 2e9, 2e-4, ("",) * 2)
    extents = [Extent((height, width), frames) for height, width, frames in sizes]
    return [fastest(layers, [extent], Footprint(1, 3072, 4), cores, 2**40).workers for extent in extents]


def planned_blends():
    """For fall-back plans: (tiles planned, tiles that stock makes, worst error) with a decoder that has no window."""

    def upsample(tile):
        made.append(tile)
        return tile[:, :3].repeat_interleave(8, 2)[:, :, 7:].repeat_interleave(32, 3).repeat_interleave(32, 4) / 8

    vae, results = load("2.3"), []
    for shape, count, cells in [((1, 7, 6), 2, 30), ((9, 2, 2), 3, 24), ((6, 6, 6), 4, 125)]:
        samples, plan, made = latent([1, *shape]), plan_tiles(shape, count, cells), []
        sizes = dict(zip(("tile_t", "tile_x", "tile_y"), plan.size, strict=True), overlap=(OVERLAP,) * 3)
        with replaced(vae.first_stage_model, "decode", upsample):
            video, tiles = vae.decode_tiled_3d(samples, **sizes), len(made)
        error = (video - vae.process_output(upsample(samples))).abs().max().item()
        results.append([torch.Size(plan.count).numel(), tiles, error])
    return results


def own_processing(name, tiling):
    """With a node's `process_output` that returns a new tensor: the error, and the shapes that each side gave it."""
    vae, seen = copy.copy(load(name)), []
    vae.process_output = lambda image: seen.append(list(image.shape)) or image.tanh()
    videos = [decode(each, latent([2, 1, 3, 3]), tiling)[0] for each in (launched(vae, 2), vae)]
    return difference(*videos)["absolute"], seen


def batches(name):
    """On a first card with room for two videos beside the VAE, and for three without it, whatever is really free."""
    vae, samples = copy.copy(load(name)), latent([3, 1, 1, 2])
    vae.size = comfy.model_management.get_total_memory(vae.device) // 3
    vae.memory_used_decode = lambda *_: 0.9 * vae.size
    with replaced(vae.patcher, "get_free_memory", lambda _: 2 * vae.size):
        expected = vae.decode(samples)
    with replaced(vae.patcher, "get_free_memory", lambda _: 1):
        return [difference(each.decode(samples), expected)["absolute"] for each in (launched(vae, 2), vae)]


def other_uses(name):
    """What nodes do with a VAE beside decoding and encoding."""
    vae = load(name)
    proxy, samples = launched(vae, 2), latent([1, 2, 2, 2])
    uses = [
        lambda vae: vae.first_stage_model.per_channel_statistics.un_normalize(samples),
        lambda vae: torch.cat([weight.flatten() for weight in vae.get_sd().values()]),
    ]
    return [torch.equal(use(proxy), use(vae)) for use in uses] + [isinstance(proxy, comfy.sd.VAE)]


def decoder_noise_settings():
    """ComfyUI-LTXVideo's decoder noise node sets these on a copy of the VAE."""
    vae, samples = load("video"), latent([1, 2, 2, 2])
    proxy = launched(vae, 2).clone()
    assert type(proxy) is type(launched(vae, 2))
    before = decode(proxy, samples)[0]
    model = vae.first_stage_model
    with replaced(model, "decode_timestep", 0.4), replaced(model, "decode_noise_scale", 0.3):
        video = decode(proxy, samples)[0]
        return [difference(video, other)["absolute"] for other in (decode(vae, samples)[0], before)]


def offload_and_release():
    vae, samples = load("2.3"), latent([1, 2, 2, 3])
    proxy = launched(vae, 2)
    executor, first = proxy.handle.executor, decode(proxy, samples)[0]
    facts = []
    for event in (lambda: None, executor.offload, comfy.model_management.unload_all_models):
        event()
        held, loads = executor.status()["models"] > 0, executor.loads
        same = torch.equal(decode(launched(vae, 2), samples)[0], first)
        facts.append({"held": held, "loads": executor.loads - loads, "same": same})
    return facts


def batch_one_by_one():
    """Stock's LTX-Video decoder takes a batch only where memory is so short that it decodes one sample at a time."""
    vae, samples = load("video"), latent([2, 1, 2, 3])
    torch.manual_seed(2)
    expected = torch.cat([vae.decode(sample) for sample in samples.split(1)])
    return difference(decode(launched(vae, 2), samples)[0], expected)["absolute"]


def passes_through(name):
    return launched(load(name), 2) is load(name)


def refused(case):
    """Raises what a user would see."""
    vae = copy.copy(load("2.0"))
    vae.patcher = vae.patcher.clone()
    if case == "image":
        vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)})
    elif case == "unrecorded":
        vae.patcher.cached_patcher_init = None
    elif case == "tiles itself":
        vae.handles_tiling = True
    proxy = launched(vae, 2)
    if case == "patched later":
        proxy.patcher.add_patches({"decoder.conv_in.conv.bias": (torch.ones(32),)})
    conv = vae.first_stage_model.decoder.conv_in
    with conv.register_forward_hook(lambda *_: None) if case == "hooked" else torch.no_grad():
        proxy.decode(
            {"audio latent": torch.zeros(1, 8, 4, 16), "thin": latent([1, 1, 1, 4])}.get(case, latent([1] * 4))
        )
