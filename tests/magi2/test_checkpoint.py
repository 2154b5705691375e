"""The released layout, and what a damaged folder is told."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitreel.models.magi2.config import Config, PreviewConfig, RefinerConfig, Sampling, read_config
from splitreel.models.magi2.pipeline import Magi2Pipeline
from splitreel.models.magi2.preview import Preview
from splitreel.models.magi2.refiner import Refiner
from splitreel.models.magi2.turbo import TurboConfig, TurboDecoder
from splitreel.models.magi2.workers import Workers
from splitreel.parallel.files import file_ref
from support.magi2_tiny import DATA, VECTORS
from support.magi2_vectors import check_vector

SHARD = "preview/model-00002-of-00003.safetensors"
EXPERT = "block.layers.1.mlp.moe_mlp.W_up"


@pytest.fixture
def folder(magi2_folder, tmp_path):
    return shutil.copytree(magi2_folder, tmp_path / "magi2")


def refusal(folder):
    with pytest.raises(ValueError) as caught:
        Magi2Pipeline(file_ref(folder))
    return str(caught.value)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("name", "prefix", "build"),
    [
        ("preview", "", lambda: Preview(PreviewConfig())),
        ("refiner", "", lambda: Refiner(RefinerConfig())),
        ("turbo_vae", "module.decoder.", lambda: TurboDecoder(TurboConfig())),
    ],
)
def test_full_size_modules_match_the_manifests(name, prefix, build):
    with torch.device("meta"):
        tensors = build().state_dict()
    dtypes = {torch.float32: "F32", torch.bfloat16: "BF16"}
    ours = {prefix + key: {"shape": list(t.shape), "dtype": dtypes[t.dtype]} for key, t in tensors.items()}
    assert ours == json.loads((DATA / "manifests" / f"{name}.json").read_text())["tensors"]


def test_without_configs_the_released_architecture_is_assumed(folder):
    shutil.rmtree(folder / "configs")
    assert read_config(folder) == Config()
    assert "misshapen (pre_adapter.video_embedder.weight is [768, 48], not [12288, 48]" in refusal(folder)


def test_configs_set_the_sampler_and_the_window(folder):
    attention = {"attn_config": {"block_size": 2, "window": {"block_t_radius": 0, "full_attn_layers": [1]}}}
    later = {"magi2_refiner_shift": 3, "magi2_refiner_data_proxy_config": attention}
    edit_json(folder / "configs/magi2_preview.json", lambda c: c.update(evaluation_config={"num_inference_steps": 9}))
    edit_json(folder / "configs/magi2_refiner.json", lambda c: c.update(evaluation_config=later))
    config = read_config(folder)
    window = config.refiner.window
    assert (config.sampling.steps, config.sampling.refiner_shift) == (9, 3.0)
    assert (window.block_side, window.frame_radius, window.row_radius, window.full_layers) == (2, 0, 2, (1,))


def test_the_refiners_config_extends_the_previews_and_cannot_change_it(folder):
    preview, refiner = folder / "configs/magi2_preview.json", folder / "configs/magi2_refiner.json"
    edit_json(preview, lambda c: c.update(evaluation_config={"shift": 6, "magi2_refiner_noise_value": 100}))
    edit_json(refiner, lambda c: c.update(evaluation_config={"shift": 6}))
    assert read_config(folder).sampling == Sampling(shift=6, noise_index=100)
    edit_json(refiner, lambda c: c.update(evaluation_config={"shift": 3}))
    assert "magi2_refiner.json: evaluation_config.shift is a setting of the preview" in refusal(folder)
    edit_json(refiner, lambda c: c.update(evaluation_config={"magi2_refiner_noise_value": 1000}))
    assert "magi2_refiner_noise_value must be below 1000" in refusal(folder)


def test_configs_and_indexes_read_the_same_as_windows_editors_save_them(folder, config):
    for path in [*folder.glob("configs/*.json"), *folder.glob("*/*.index.json"), *folder.glob("turbo_vae/*.json")]:
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    Magi2Pipeline(file_ref(folder))
    assert read_config(folder) == config


def test_an_audio_decoder_of_another_kind_is_refused(folder):
    path = folder / "stable-audio-open-1.0/model_config.json"
    path.write_text(path.read_text().replace('"latent_dim"', '"final_tanh": true, "latent_dim"'))
    assert "sets final_tanh" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"activation_type": "gelu"}, 'activation_type is "gelu", and only "swiglu7" is supported'),
        ({"num_layers": "4"}, 'num_layers is "4", and must be a whole number'),
        ({"head_dim": 0}, "head_dim is 0"),
        ({"attn_softcap": float("inf")}, "attn_softcap is Infinity, and must be a finite number"),
        ({"num_query_groups": 5}, "does not split into heads of 16 in 5 query groups"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, change, told):
    edit_json(folder / "configs/magi2_preview.json", lambda content: content["arch_config"].update(change))
    message = refusal(folder)
    assert told in message and "magi2_preview.json" in message


@pytest.mark.parametrize(
    "name",
    [
        SHARD,
        "refiner/model.safetensors.index.json",
        "turbo_vae/checkpoint.ckpt",
        "stable-audio-open-1.0/model.safetensors",
        "vae/Wan2.2_VAE.pth",
        "text_encoder/tokenizer.json",
        "text_encoder/model-00001-of-00001.safetensors",
    ],
)
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    assert name.split("/")[1] in refusal(folder)


@pytest.mark.parametrize("name", [SHARD, "turbo_vae/checkpoint.ckpt", "preview/model.safetensors.index.json"])
def test_a_file_that_was_cut_off_is_named(folder, name):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2])
    assert name.split("/")[1] in refusal(folder)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda tensors: tensors.pop(EXPERT), f"1 missing ({EXPERT})"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT][:40]}), f"{EXPERT} is [40, 32, 48], not [48, 32, 48]"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT].to(torch.float8_e4m3fn)}), f"quantised ({EXPERT}"),
    ],
)
def test_a_wrong_tensor_is_named(folder, change, told):
    edit_tensors(folder / SHARD, change)
    assert told in refusal(folder)


def test_extra_tensors_are_left_out(folder, config, workers):
    for name in (SHARD, "stable-audio-open-1.0/model.safetensors"):
        edit_tensors(folder / name, lambda tensors: tensors.update(stray=torch.zeros(1)))
    Magi2Pipeline(file_ref(folder))
    check_vector(VECTORS / "preview_cfg_pair.safetensors", Workers(file_ref(folder), config, workers(1)))


def test_a_tensor_missing_from_the_text_encoder_is_not_made_up(folder):
    name = "layers.1.mlp.up_proj.weight"
    shard = folder / "text_encoder/model-00001-of-00001.safetensors"
    edit_tensors(shard, lambda tensors: tensors.pop(f"model.language_model.{name}"))
    assert f"1 missing ({name})" in refusal(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    index = folder / "preview/model.safetensors.index.json"
    edit_json(index, lambda content: content["weight_map"].update({EXPERT: "../refiner/other.safetensors"}))
    assert "not a file beside it" in refusal(folder)


@pytest.mark.parametrize("name", ["turbo_vae/checkpoint.ckpt", "vae/Wan2.2_VAE.pth"])
def test_a_pickle_with_code_is_refused_and_not_run(folder, name):
    class Payload:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    torch.save({"state_dict": Payload()}, folder / name)
    assert "could run code" in refusal(folder)
    assert not (folder / "ran").exists()
