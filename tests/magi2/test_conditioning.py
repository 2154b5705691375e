"""Prompts, text features, reference images and schedules, against the official code's figures."""

import json
import logging

import pytest
import torch
from PIL import Image
from transformers import Qwen3_5TextModel

from splitreel.models.magi2.image import fit_image
from splitreel.models.magi2.latents import unwhiten, whiten
from splitreel.models.magi2.pipeline import Magi2Pipeline
from splitreel.models.magi2.prompts import format_prompt, left_out_of
from splitreel.models.magi2.sampler import make_solver, signal_scale
from splitreel.models.magi2.text import MAX_TOKENS, load_tokenizer, tokenize
from splitreel.parallel.files import file_ref
from support.magi2_tiny import DATA

CONSTANTS = json.loads((DATA / "constants.json").read_text())
PROMPTS = json.loads((DATA / "prompt_format.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def tokenizer(magi2_folder):
    return load_tokenizer(magi2_folder / "text_encoder")


@pytest.mark.parametrize("case", PROMPTS, ids=range(len(PROMPTS)))
def test_prompts_are_worded_as_the_official_code_words_them(case):
    assert format_prompt(case["prompt"]) == case["text_to_video"]
    assert format_prompt(case["prompt"], with_image=True) == case["image_to_video"]


@pytest.mark.parametrize("case", PROMPTS, ids=range(len(PROMPTS)))
def test_a_byte_order_mark_changes_nothing(case):
    assert format_prompt("\ufeff" + case["prompt"]) == case["text_to_video"]


@pytest.mark.parametrize(
    ("more", "lost"),
    [
        ({}, None),
        ({"dynamic_layer": [{"segment_description": "She runs."}]}, "dynamic_layer[0].segment_description"),
        ({"dynamic_layer": {"timeline_segments": "soon"}}, "dynamic_layer.timeline_segments"),
        ({"dynamic_layer": {"timeline_segments": [{"audio": {"dialogue_lines": [{"speaker": "Ann"}]}}]}}, "speaker"),
        ({"camera": "a slow pan", "seconds": 0}, "camera, seconds"),
        ({"reference_layer": "a red coat"}, "reference_layer"),
    ],
)
def test_words_that_the_format_has_no_place_for_are_named(more, lost):
    warning = left_out_of(json.dumps({"global_layer": {"description": "Rain.", "context": " "}} | more))
    assert f"{lost}, so the model does not see" in warning if lost else warning == ""


def test_encoding_announces_what_is_left_out(magi2_folder, workers, caplog):
    Magi2Pipeline(file_ref(magi2_folder)).on(workers(2)).encode(PROMPTS[1]["prompt"])
    assert "global_layer.camera, global_layer.alive_subjects_static[0].visual_attributes.height" in caplog.text
    assert "takes the place" in left_out_of(PROMPTS[1]["prompt"], with_image=True)


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ('{"global_layer": "A fox"}', "Nothing is left.*no place for global_layer,"),
        ('{"global_layer": {"scene": "A fox"}}', "Nothing is left.*no place for global_layer.scene,"),
        ('{"global_layer": {"description": "A fox", "description": "runs"}}', "'description' twice"),
        ('{"global_layer": ' + "[" * 40 + "1" + "]" * 40 + "}", "nested over 32 levels"),
        ("[" * 50_000, "nested over 32 levels"),
        ("A caf\udce9", "not valid UTF-8"),
        ('{"global_layer": {"description": "\\ud800"}}', "not valid UTF-8"),
    ],
    ids=range(7),
)
def test_a_prompt_that_cannot_be_worded_is_refused(prompt, complaint):
    with pytest.raises(ValueError, match=complaint):
        format_prompt(prompt)


def test_a_mistyped_structured_prompt_gets_a_warning():
    prompt = '{"global_layer": {"description": "Rain.",}}'
    assert format_prompt("Rain {heavy}.") == "Rain {heavy}." and not left_out_of("Rain {heavy}.")
    assert format_prompt(prompt) == prompt
    assert "not valid JSON" in left_out_of(prompt) and "line 1 column" in left_out_of(prompt)


def test_cjk_characters_and_early_capitals_are_split_off(tokenizer):
    def pieces(text):
        return [piece for piece, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)]

    assert len(pieces("早上好")) == 3
    assert pieces("Figure") == ["F", "igure"] and pieces("Video") == ["Video"]


def test_features_are_the_third_hidden_state_from_the_end(magi2, magi2_folder, tokenizer):
    texts = ["A kite. <Figure 1> and <Figure 1>", "早上 on a beach", ""]
    reference = Qwen3_5TextModel.from_pretrained(magi2_folder / "text_encoder", dtype=torch.float32)
    marked, unmarked, empty = magi2(2).encode_texts(texts)
    for text, encoded in zip(texts, (marked, unmarked), strict=False):
        with torch.no_grad():
            states = reference(torch.tensor([tokenizer(text)["input_ids"]]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(encoded["features"], states[-3][0], rtol=1e-4, atol=1e-4)
    assert tokenizer.decode(tokenizer(texts[0])["input_ids"][4:14]) == "<Figure 1>"
    torch.testing.assert_close(marked["marker"], marked["features"][4:14].mean(0))
    assert not unmarked["marker"].any() and empty["features"].shape == (0, 80)


def test_a_prompt_past_the_limit_is_cut_with_a_warning(magi2, tokenizer, caplog):
    assert tokenize(tokenizer, " kite" * MAX_TOKENS)[2] == MAX_TOKENS
    with caplog.at_level(logging.WARNING, "splitreel"):
        (encoded,) = magi2(2).encode_texts([" kite" * MAX_TOKENS + "<Figure 1>"])
    assert len(encoded["features"]) == 7000 and not encoded["marker"].any()
    assert "7010 tokens" in caplog.text and "first 7000" in caplog.text


@pytest.mark.parametrize("case", CONSTANTS["reference_image_sizes"], ids=lambda case: str(case["source_wh"]))
def test_reference_images_keep_their_shape(case):
    pixels = fit_image(Image.new("RGB", tuple(case["source_wh"]), (255, 0, 77)), *case["clip_wh"])
    assert pixels.shape == (1, 3, 1, *case["encoded_wh"][::-1])
    assert pixels[0, :, 0, 99, 99].tolist() == torch.tensor([1, -1, 77 / 127.5 - 1]).bfloat16().tolist()


def test_a_sliver_of_an_image_is_refused():
    with pytest.raises(ValueError, match="2000x20 image would be under 32 pixels"):
        fit_image(Image.new("RGB", (2000, 20)), 896, 512)


@pytest.mark.parametrize("name", ["preview", "refiner"])
def test_the_shipped_schedules(name):
    schedule = CONSTANTS["schedules"][name]
    solver = make_solver(schedule["steps"], schedule["shift"])
    assert solver.timesteps.tolist() == schedule["timesteps"] and solver.sigmas.tolist() == schedule["sigmas"]


def test_hand_off_scales_and_latent_statistics():
    for index, scale in CONSTANTS["handoff_signal_scale"].items():
        assert signal_scale(int(index)) == pytest.approx(scale, abs=2e-7)
    raw = unwhiten(torch.tensor([0.0, 1.0]).expand(1, 48, 1, 1, 2)).view(48, 2)
    torch.testing.assert_close(raw[:, 0], torch.tensor(CONSTANTS["latent_mean"]))
    torch.testing.assert_close(raw[:, 1] - raw[:, 0], torch.tensor(CONSTANTS["latent_std"]))
    torch.testing.assert_close(whiten(raw.view(1, 48, 1, 1, 2)).view(48, 2)[:, 1], torch.ones(48))
