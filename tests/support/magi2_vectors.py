"""Running a file of reference vectors on MAGI-2's workers."""

from functools import partial

import torch
from safetensors import safe_open

from splitreel.models.magi2.audio import resample
from splitreel.models.magi2.sampler import add_noise, denoise, guide, make_solver, upsample

from .magi2_tiny import read_vector


def is_vector(path):
    """Weights are safetensors files too."""
    with safe_open(path, "pt") as file:
        return any(name.startswith("out.") for name in file.keys())  # noqa: SIM118


def check_vector(path, model):
    """Every expected output must be computed by `model`, a `Workers`, to within the file's own tolerance."""
    case, expected = read_vector(path)
    computed = run_vector(case, model)
    assert expected
    for name, wanted in expected.items():
        torch.testing.assert_close(
            computed[name], wanted, rtol=0, atol=case["atol"], msg=lambda text, name=name: f"{name}: {text}"
        )


def run_vector(case, model):
    return _KINDS[case["kind"]](case, model)


def _texts(case):
    return [case[name][0] for name in ("text", "negative_text") if name in case]


def _conditioning(case):
    images, markers = (list(case.get(name, ())) for name in ("image_latent", "image_token"))
    return {"texts": _texts(case), "images": images, "markers": markers}


def _preview_forward(case, model):
    video, audio = model.predict_preview(_conditioning(case), [case["video"], case["audio"]], case["timestep"])
    return {"video_velocity": video, "audio_velocity": audio}


def _preview_pair(case, model):
    both = _preview_forward(case, model)
    return both | {
        f"guided_{name}_velocity": guide(both[f"{name}_velocity"], case[f"{name}_guidance"])
        for name in ("video", "audio")
    }


def _trajectory(case, predict, latents):
    scales = [case[f"{name}_guidance"] for name in latents]
    steps = list(denoise(predict, list(latents.values()), scales, case["steps"], case["shift"]))
    solver = make_solver(case["steps"], case["shift"])
    outputs = {"sigmas": solver.sigmas, "timesteps": solver.timesteps}
    for index, name in enumerate(latents):
        outputs[name] = steps[-1].latents[index]
        outputs[f"{name}_steps"] = torch.stack([step.latents[index] for step in steps])
        outputs[f"guided_{name}_velocity_steps"] = torch.stack([step.velocities[index] for step in steps])
    return outputs


def _preview_sample(case, model):
    predict = partial(model.predict_preview, _conditioning(case))
    return _trajectory(case, predict, {"video": case["video"], "audio": case["audio"]})


def _refiner_forward(case, model):
    velocities = model.predict_refiner(_texts(case), [case[name] for name in ("video", "audio") if name in case])
    return dict(zip(("video_velocity", "audio_velocity"), velocities, strict=False))


def _handoff(case, model):
    upsampled = upsample(case["video"], case["height"] // 16, case["width"] // 16)
    start = add_noise(upsampled, case["noise"], case["noise_index"])
    refined = _trajectory(case, partial(model.predict_refiner, _texts(case)), {"video": start})
    return refined | {"upsampled": upsampled, "start": start}


def _turbo_decode(case, model):
    return {"pixels": torch.cat(list(model.decode_video(case["video"])), dim=2)}


def _audio_decode(case, model):
    raw = model.decode_audio(case["audio"])
    return {"raw_waveform": raw, "waveform": resample(raw)}


_KINDS = {
    "preview_forward": _preview_forward,
    "preview_pair": _preview_pair,
    "preview_sample": _preview_sample,
    "refiner_forward": _refiner_forward,
    "handoff": _handoff,
    "turbo_decode": _turbo_decode,
    "audio_decode": _audio_decode,
}
