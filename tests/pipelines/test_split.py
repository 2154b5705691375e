"""The transformer on the workers against diffusers' own, for every kind of call, layout and way to hold weights."""

import copy
import functools

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_ltx2

from splitreel.models.diffusers_ltx.adapter import SplitTransformer
from splitreel.models.diffusers_ltx.transformer import RemoteTransformer
from splitreel.models.pipeline import Lora
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.attention.split import SplitAttention
from splitreel.parallel.files import file_ref
from splitreel.parallel.group import Group
from splitreel.parallel.layout import Layout, Mesh
from splitreel.workers.caller import executors
from splitreel.workers.caller.input_cache import InputCache
from support import tiny_pipelines
from support.ltx_folders import load_plain

LAYOUTS = [
    "ulysses=2",
    "ulysses=3 chunks=2",
    "ring=3 chunks=2",
    "ring=3 chunks=2 relay",
    "ring=2 ulysses=2",
    "batch=2 ulysses=2",
    "batch=2 ring=2 relay",
]
GRIDS = {"even": (2, 2, 4), "prime": (1, 1, 13), "fewer tokens than ranks": (1, 1, 2)}


@pytest.fixture(scope="module")
def plain(ltx_folder):
    return functools.cache(
        lambda family: diffusers.AutoModel.from_pretrained(f"{ltx_folder(family)}/transformer").requires_grad_(False)
    )


@pytest.fixture(scope="module")
def handle(ltx_folder, workers):
    @functools.cache
    def on_four_workers(family, layout="ulysses", weights="auto", dtype=torch.float32):
        parallel_config = workers(4, layout=layout, weights=weights)
        return RemoteTransformer(parallel_config, file_ref(ltx_folder(family) / "transformer"), dtype)

    return on_four_workers


def call(model, grid=(3, 1, 5), kind="plain", batch=2):
    """Arguments as diffusers' pipelines pass them, with a padded prompt and an odd audio length."""
    torch.manual_seed(1)
    config, tokens = model.config, grid[0] * grid[1] * grid[2]
    sigma = torch.linspace(900.0, 400.0, batch)
    mask = (torch.arange(9) < torch.arange(3, 3 + batch)[:, None]).long()
    video_only, projected = "audio_in_channels" not in config, config.get("use_prompt_embeddings", True)
    arguments = {
        "hidden_states": torch.randn(batch, tokens, config.in_channels),
        "encoder_hidden_states": torch.randn(batch, 9, config.caption_channels if projected else 64),
        "encoder_attention_mask": mask,
        "timestep": sigma[:, None] * torch.rand(batch, tokens) if kind == "image" else sigma,
        **dict(zip(("num_frames", "height", "width"), grid, strict=True)),
    }
    if kind == "coordinates":
        coordinates = 100 * torch.rand(batch, 3, tokens, 2)
        arguments["video_coords"] = coordinates[..., 0] if video_only else coordinates
    if video_only:
        return arguments | {"rope_interpolation_scale": (8 / 25, 32, 32)}
    kinds = {
        "image": {"audio_timestep": sigma, "use_cross_timestep": config.cross_attn_mod},
        "stg": {"spatio_temporal_guidance_blocks": [1]},
        "stg on one sample": {"spatio_temporal_guidance_blocks": [0], "perturbation_mask": torch.eye(batch)[0]},
        "isolated": {"isolate_modalities": True},
        "reference mask": {"video_self_attention_mask": 1 - (torch.rand(batch, tokens, tokens) < 0.3).float()},
        "keyframes": {"video_keyframes_mask": (torch.rand(batch, tokens, 1) < 0.5).float()},
    }
    audio = {
        "audio_hidden_states": torch.randn(batch, 7, config.audio_in_channels),
        "audio_encoder_hidden_states": torch.randn(batch, 9, config.caption_channels if projected else 32),
        "audio_encoder_attention_mask": mask,
        "audio_num_frames": 7,
        "sigma": sigma,
        "fps": 12.0,
    }
    return arguments | audio | kinds.get(kind, {})


def assert_same(got, expected, label=""):
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0, msg=lambda text: f"{label}: {text}")


def assert_every_layout_equals_diffusers(model, handle, family, arguments):
    expected = model(**arguments, return_dict=False)
    for layout in LAYOUTS:
        transformer = handle(family, layout)
        assert_same(transformer(**arguments, return_dict=False), expected, layout)
        if arguments["hidden_states"].shape[1] >= 4:
            assert transformer.handle.executor.notes["layout"].startswith(f"{Layout.parse(layout)} on")


@pytest.mark.parametrize("family", tiny_pipelines.FAMILIES)
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.release_except("prime", "ranks-ltx-2.5")
def test_any_length(plain, handle, family, grid):
    assert_every_layout_equals_diffusers(plain(family), handle, family, call(plain(family), GRIDS[grid]))


@pytest.mark.parametrize("family", tiny_pipelines.FAMILIES)
@pytest.mark.parametrize("kind", ["image", "coordinates"])
def test_inputs_per_token(plain, handle, family, kind):
    assert_every_layout_equals_diffusers(plain(family), handle, family, call(plain(family), kind=kind, batch=3))


@pytest.mark.parametrize("kind", ["stg", "stg on one sample", "isolated", "reference mask", "keyframes"])
def test_guidance_and_conditions(plain, handle, kind):
    model = plain("ltx-2.5")
    arguments = call(model, kind=kind)
    assert (model(**arguments).sample - model(**call(model)).sample).abs().max() > 1e-3
    assert_every_layout_equals_diffusers(model, handle, "ltx-2.5", arguments)


@pytest.mark.parametrize("weights", ["replicate", "shard", "stream"])
@pytest.mark.parametrize("layout", ["ring=4 relay", "ulysses=2"])
@pytest.mark.release_except("relay-shard", "=2-replicate", "=2-stream")
def test_loras_come_and_go_in_every_weights_mode(plain, handle, ltx_folder, lora_file, weights, layout):
    arguments, transformer = call(plain("ltx-2.3")), handle("ltx-2.3", layout, weights)
    base = plain("ltx-2.3")(**arguments, return_dict=False)
    pipe = load_plain(ltx_folder("ltx-2.3"), text_encoder=None)
    pipe.load_lora_weights(lora_file, adapter_name="style")
    for strength, scale in ((1.0, 1.0), (0.5, 0.5)):
        pipe.set_adapters("style", strength)
        transformer.loras = [Lora(file_ref(lora_file), strength)]
        options = {"attention_kwargs": {"scale": scale}, "return_dict": False}
        expected = pipe.transformer(**arguments, **options)
        assert (expected[0] - base[0]).abs().max() > 0.01
        assert_same(transformer(**arguments, **options), expected)
    transformer.loras = []
    assert_same(transformer(**arguments, return_dict=False), base)


def test_what_each_mode_keeps_and_offloading_gives_back(plain, handle):
    executors.release_models()  # offloading the earlier tests' models, one by one, would take seconds
    model = plain("ltx-2.5")
    arguments = call(model)
    blocks = sum(weight.nbytes for weight in model.transformer_blocks.parameters())
    rest = sum(weight.nbytes for weight in model.parameters()) - blocks
    for mode, share in (("replicate", 1), ("shard", 1 / 4), ("stream", 0)):
        transformer = handle("ltx-2.5", weights=mode)
        before = transformer(**arguments).sample
        assert transformer.handle.call("resident_bytes") == pytest.approx([rest + share * blocks] * 4, rel=0.02)
        with transformer.handle.executor.turn:
            transformer.handle.executor.offload()
        assert transformer.handle.call("resident_bytes") == [0] * 4
        assert torch.equal(transformer(**arguments).sample, before)


@pytest.mark.parametrize("family", ["ltx-video", "ltx-2.5"])
def test_bfloat16(plain, handle, family):
    arguments = call(plain(family), kind="image")
    arguments |= {name: value.bfloat16() for name, value in arguments.items() if name.endswith("hidden_states")}
    expected = copy.deepcopy(plain(family)).bfloat16()(**arguments).sample
    for layout, weights in (("ulysses", "shard"), ("ring=4 relay", "stream")):
        got = handle(family, layout, weights, torch.bfloat16)(**arguments).sample
        assert got.dtype == torch.bfloat16
        assert (got.float() - expected.float()).norm() / expected.float().norm() < 0.01


def cost(plain, handle, family, layout, grid=(2, 2, 4)):
    transformer = handle(family, layout)
    transformer(**call(plain(family), grid))
    return transformer.handle.costs[0]


@pytest.mark.parametrize(("family", "per_block"), [("ltx-video", 2), ("ltx-2.5", 3)])
def test_collectives_and_checkpoints_per_block(plain, handle, family, per_block):
    cost(plain, handle, family, "ulysses=4")  # the first call also agrees on a weights mode
    counts, blocks = cost(plain, handle, family, "ulysses=4"), plain(family).config.num_layers
    assert sum(counts["collectives"].values()) == per_block * blocks
    assert counts["checkpoints"] == blocks


def test_audio_attention_sends_no_video(plain, handle):
    short, long = (cost(plain, handle, "ltx-2.5", "ulysses=2", (frames, 2, 2))["bytes_sent"] for frames in (1, 8))
    assert short["replicated"] == long["replicated"] > 0


def test_relaying_halves_the_ring_traffic(plain, handle):
    ring, relay = (cost(plain, handle, "ltx-video", layout)["bytes_sent"] for layout in ("ring=2", "ring=2 relay"))
    assert ring["ring"] == 2 * relay["ring"] > 0


def test_conditioning_crosses_once_and_empty_masks_never(plain, handle, monkeypatch):
    messages, prepare = [], InputCache.prepare
    monkeypatch.setattr(InputCache, "prepare", lambda *args: messages.append(prepare(*args)) or messages[-1])
    arguments = call(plain("ltx-2.5"))
    arguments["encoder_hidden_states"] += 1
    arguments["encoder_attention_mask"] = torch.ones(2, 9)
    for _ in range(2):
        got = handle("ltx-2.5")(**copy.deepcopy(arguments), return_dict=False)
    assert_same(got, plain("ltx-2.5")(**arguments, return_dict=False))
    assert any(torch.equal(tensor, arguments["encoder_hidden_states"]) for tensor in messages[0].new.values())
    assert messages[1].new == {}
    assert messages[1].values["inputs"]["encoder_attention_mask"] is None


def run_here(model, arguments, ranks=1):
    """As the first of `ranks`. With no link nothing arrives, so only a lone rank's numbers mean anything."""
    mesh = Mesh.of(Group(None, range(ranks), 0, torch.device("cpu")), Layout(ulysses=ranks))
    return SplitTransformer(model)(arguments, SplitAttention(mesh, arguments["hidden_states"].shape[1], Kernels()))


@pytest.mark.parametrize("family", ["ltx-video", "ltx-2.5"])
def test_a_rank_prepares_only_its_own_tokens(plain, family):
    model, rows = copy.deepcopy(plain(family)), []
    model.rope.register_forward_hook(lambda module, args, table: rows.append(table[0].shape[-2]))
    model.time_embed.register_forward_hook(lambda module, args, embedding: rows.append(len(embedding[0])))
    run_here(model, call(model, (2, 2, 4), "image", batch=1), ranks=2)
    assert rows == [8, 8]


def test_other_instances_are_untouched(plain):
    model = plain("ltx-2.3")
    arguments = call(model)
    assert_same(run_here(copy.deepcopy(model), arguments), model(**arguments, return_dict=False))


def test_a_diffusers_that_attends_another_way_is_refused(plain, monkeypatch):
    monkeypatch.setattr(transformer_ltx2, "dispatch_attention_fn", lambda query, *args, **kwargs: query)
    with pytest.raises(RuntimeError, match=r"diffusers .* cannot be split"):
        run_here(copy.deepcopy(plain("ltx-2.3")), call(plain("ltx-2.3")))
