"""The Python API: a pipeline that the user loaded, put on workers and called as usual."""

import subprocess
import sys

import diffusers
import PIL.Image
import pytest
import torch

import splitreel
from splitreel.models.diffusers_ltx.vae import use_neighbourhood_kernel
from support import tiny_pipelines
from support.ltx_folders import load_plain

CALL = {"prompt": "A fox barks.", "width": 96, "height": 96, "num_frames": 9, "num_inference_steps": 2}
CALL["max_sequence_length"] = 32


def generate(pipe, **changes):
    output = pipe(**CALL | {"output_type": "pt"} | changes, generator=torch.Generator().manual_seed(3))
    return [tensor for tensor in (output.frames, output.get("audio")) if tensor is not None]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.fixture
def two(workers):
    workers(2)  # so that leaving the block does not stop the shared pool
    with splitreel.Workers("cpu:2", layout="ulysses") as two:
        yield two


def test_the_package_imports_without_torch(tmp_path):
    code = "import sys, splitreel; assert 'torch' not in sys.modules; assert not hasattr(splitreel, 'Worker')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=60)


@pytest.mark.parametrize(("family", "from_image"), [("ltx-video", False), ("ltx-2.3", True)])
def test_a_pipeline_is_called_as_usual_and_comes_back_unchanged(ltx_folder, workers, family, from_image):
    workers(2)
    pipe = load_plain(ltx_folder(family), from_image)
    image = {"image": PIL.Image.new("RGB", (96, 96), "teal")} if from_image else {}
    expected, transformer, local_calls = generate(pipe, **image), pipe.transformer, []
    with splitreel.Workers("cpu:2", layout="ring") as two:
        assert two.put(pipe) is pipe
        for module in (transformer, pipe.vae.decoder):
            module.register_forward_hook(lambda *_: local_calls.append(1))
        assert_same(generate(pipe, **image), expected)
        assert two.status()["notes"]["layout"].startswith("ring=2")
    assert not local_calls
    assert pipe.transformer is transformer
    assert_same(generate(pipe, **image), expected)
    assert local_calls


def test_a_pipeline_with_conditions_and_offloading(ltx_folder, two):
    from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition

    pipe = diffusers.LTX2ConditionPipeline.from_pretrained(ltx_folder("ltx-2.5"))
    ends = [(0, "teal", 1.0), (-1, "red", 0.7)]
    conditions = [LTX2VideoCondition(PIL.Image.new("RGB", (96, 96), colour), at, force) for at, colour, force in ends]
    expected = generate(pipe, conditions=conditions)
    two.put(pipe).enable_model_cpu_offload(device="cpu")
    assert_same(generate(pipe, conditions=conditions), expected)


def test_the_diffusion_decode_pipeline(ltx_folder, two):
    decoder = diffusers.LTX2VideoDiffusionDecoderModel.from_pretrained(ltx_folder("ltx-2.5") / "diffusion_decoder")
    pipe = diffusers.LTX2VideoDiffusionDecodePipeline(decoder, diffusers.FlowMatchEulerDiscreteScheduler())
    latents = torch.randn(1, tiny_pipelines.LATENT_CHANNELS, 2, 3, 3)

    def decode():
        return pipe(latents, torch.Generator().manual_seed(1), output_type="pt", denormalize=False).frames

    use_neighbourhood_kernel(decoder)  # test_whole.py compares with diffusers' own, which is far slower
    expected, calls = decode(), two.status()["calls"]
    two.put(pipe)
    assert_same(decode(), expected)
    assert two.status()["calls"] > calls


@pytest.mark.skipif(diffusers.__version__.startswith("0.43."), reason="keyframes came with diffusers 0.44")
@pytest.mark.parametrize("tiled", [False, True])
def test_a_decode_with_keyframes_runs_unsplit_and_says_so(ltx_folder, two, caplog, tiled):
    config = diffusers.LTX2VideoDiffusionDecoderModel.load_config(ltx_folder("ltx-2.5") / "diffusion_decoder")
    decoder = diffusers.LTX2VideoDiffusionDecoderModel.from_config(config, decoder_keyframe_type_embedding=True).eval()
    if tiled:
        decoder.enable_tiling(tile_sample_min_width=64, tile_sample_stride_width=32)
    pipe = diffusers.LTX2VideoDiffusionDecodePipeline(decoder, diffusers.FlowMatchEulerDiscreteScheduler())
    latents, keyframe = torch.randn(1, tiny_pipelines.LATENT_CHANNELS, 3, 3, 3).split(2, dim=2)

    def decode():
        keyframes = {"keyframe_latents": keyframe, "keyframe_frame_indices": [4]}
        return pipe(latents, torch.Generator().manual_seed(1), output_type="pt", **keyframes).frames

    expected = decode()
    two.put(pipe)
    assert_same(decode(), expected)
    assert "with keyframe_latents and keyframe_frame_indices, so it runs unsplit" in caplog.text


def test_loras_are_given_to_put(ltx_folder, two, lora_file):
    plain = load_plain(ltx_folder("ltx-video"))
    base = generate(plain)
    plain.load_lora_weights(lora_file, adapter_name="style")
    plain.set_adapters("style", 0.5)
    with pytest.raises(ValueError, match="has LoRAs loaded"):
        two.put(plain)

    pipe = two.put(load_plain(ltx_folder("ltx-video")), loras={lora_file: 0.5})
    assert_same(generate(pipe), generate(plain))
    assert_same(generate(two.put(pipe)), base)
    with pytest.raises(ValueError, match=r"workers\.put\(pipe, loras="):
        pipe.load_lora_weights(lora_file)


def edit_a_weight(pipe):
    with torch.no_grad():
        pipe.transformer.proj_out.weight[8, 20] += 1


def scale_a_weight_unseen_by_autograd(pipe):
    pipe.transformer.proj_out.weight.data *= 2


def cast_by_layer(pipe):
    pipe.transformer.enable_layerwise_casting(torch.bfloat16, torch.float32)


def build_in_memory(pipe):
    pipe.transformer = tiny_pipelines.build_transformer("ltx-video")


def swap_the_attention(pipe):
    class Blurred(type(pipe.transformer.transformer_blocks[0].attn1.processor)):
        pass

    pipe.transformer.set_attn_processor(Blurred())


def hook_a_block(pipe):
    pipe.transformer.transformer_blocks[0].register_forward_hook(lambda module, args, out: out * 2)


def replace_a_forward(pipe):
    pipe.transformer.transformer_blocks[1].forward = lambda hidden_states, **_: hidden_states


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (edit_a_weight, "has been changed since"),
        (scale_a_weight_unseen_by_autograd, "has been changed since"),
        (build_in_memory, "save_pretrained"),
        (cast_by_layer, "hooks"),
        (hook_a_block, "transformer_blocks.0"),
        (replace_a_forward, "transformer_blocks.1"),
        (swap_the_attention, "Blurred"),
    ],
)
def test_a_change_that_the_workers_would_not_see_is_refused(ltx_folder, two, change, complaint):
    pipe = load_plain(ltx_folder("ltx-video"))
    change(pipe)
    transformer = pipe.transformer
    with pytest.raises(ValueError, match=complaint):
        two.put(pipe)
    assert pipe.transformer is transformer


def test_misuse_is_named(ltx_folder, workers, two, tmp_path):
    pipe = two.put(load_plain(ltx_folder("ltx-2.0")))
    with pytest.raises(ValueError, match="not understood"):
        splitreel.Workers("both")
    with pytest.raises(RuntimeError, match="not running"):
        splitreel.Workers("cpu:2").put(pipe)
    with pytest.raises(ValueError, match="not an LTX pipeline"):
        two.put(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="already on other workers"), splitreel.Workers("cpu:2") as others:
        others.put(pipe)
    with pytest.raises(ValueError, match=r"hold this transformer in torch\.float32"):
        generate(pipe.to(torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True], ids=["on the GPU", "offloaded"])
def test_on_gpus(ltx_folder, offload):
    expected = generate(load_plain(ltx_folder("ltx-2.3")).to("cuda"))
    with splitreel.Workers("0,1" if torch.cuda.device_count() > 1 else "0,0", layout="ulysses") as gpus:
        pipe = gpus.put(load_plain(ltx_folder("ltx-2.3")))
        pipe.enable_model_cpu_offload() if offload else pipe.to("cuda")
        torch.testing.assert_close(generate(pipe), expected, atol=5e-3, rtol=0)
