"""The released widths and token counts on the meta device: the calculated costs against what the code really does."""

from dataclasses import replace

import pytest
import torch

from splitreel.models.magi2.budget import Capacity
from splitreel.models.magi2.config import PreviewConfig, RefinerConfig
from splitreel.models.magi2.costs import preview_workload, refiner_workload, step_cost
from splitreel.models.magi2.experts import share_experts
from splitreel.models.magi2.footprint import decoder_footprint, preview_footprint, refiner_footprint
from splitreel.models.magi2.preview import Preview
from splitreel.models.magi2.refiner import Refiner
from splitreel.models.magi2.split import preview_samples, run_preview, run_refiner
from splitreel.models.magi2.turbo import TurboConfig, TurboDecoder
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.planner import Machine
from splitreel.parallel.workers.placement import Placement
from support.magi2_dry import Meter, lone_rank

META = torch.device("meta")
PREVIEW_GRID, REFINER_GRID = (32, 32, 56), (63, 68, 120)
TEXT = torch.empty(500, 5120, device=META)
TOKENS = 57344 + 250 + 500


def assert_costs(meter, group, cost, footprint):
    sent = group.traffic.bytes_sent
    experts = sent["experts_in"] + sent["experts_out"]
    assert meter.flops * group.size == pytest.approx(cost.flops, rel=0.03)
    assert experts == pytest.approx(cost.expert_bytes, rel=0.001)
    assert sum(sent.values()) - experts == pytest.approx(cost.attention_bytes, rel=0.001)
    assert meter.peak <= footprint.working <= 1.35 * meter.peak


@pytest.mark.parametrize("layout", [Layout(), Layout(ulysses=8), Layout(2, 2, 2)], ids=str)
def test_a_540p_preview_step_costs_what_is_calculated(layout):
    config = replace(PreviewConfig(), num_layers=2, modal_layers=(0,), expert_layers=(1,))
    group = lone_rank(layout.workers, META)
    with META:
        model = Preview(config, share=share_experts(config, group.size)[0]).requires_grad_(False)
        video, audio = torch.empty(48, *PREVIEW_GRID), torch.empty(250, 64)
    samples = preview_samples(video, audio, {"texts": [TEXT, TEXT], "images": [], "markers": []})
    with Meter("meta") as meter:
        run_preview(model, samples, 500, group, Mesh.of(group, layout), Kernels(check=False))
    cost = step_cost(preview_workload(config, TOKENS), layout, config)
    assert_costs(meter, group, cost, preview_footprint(config, 2 * TOKENS, layout, META))


@pytest.mark.parametrize("layout", [Layout(), Layout(ulysses=8), Layout(ring=2, ulysses=2)], ids=str)
def test_a_1080p_refiner_layer_costs_what_is_calculated(layout):
    config, group = replace(RefinerConfig(), num_layers=1), lone_rank(layout.workers, META)
    with META:
        model = Refiner(config).requires_grad_(False)
    video, audio = torch.empty(48, *REFINER_GRID), torch.empty(0, 64)
    with Meter("meta") as meter:
        run_refiner(model, video, audio, [TEXT], Mesh.of(group, layout), Kernels(check=False))
    cost = step_cost(refiner_workload(config, REFINER_GRID, 500, branches=1), layout)
    assert_costs(meter, group, cost, refiner_footprint(config, REFINER_GRID, 500, layout, META))
    # There are 4080 query blocks.
    assert 0 < sum(count for name, count in meter.calls.items() if "scaled_dot_product" in name) <= 200


def test_a_1080p_decoder_window_takes_what_is_calculated():
    with META:
        decoder = TurboDecoder(TurboConfig()).bfloat16().requires_grad_(False)
        latent = torch.empty(1, 48, 9, 68, 120, dtype=torch.bfloat16)
    with Meter("meta") as meter:
        assert decoder(latent, first_window=False).shape == (1, 3, 36, 1088, 1920)
    assert meter.peak <= decoder_footprint(TurboConfig(), REFINER_GRID, META).working <= 1.35 * meter.peak


@pytest.mark.parametrize(("ranks", "gigabytes"), [(1, 228.1), (2, 119.3), (4, 64.9), (8, 37.8)])
def test_preview_weights_per_rank(ranks, gigabytes):
    footprint = preview_footprint(PreviewConfig(), 2 * TOKENS, Layout(ulysses=ranks), META)
    assert footprint.weights("replicate") / 1e9 == pytest.approx(gigabytes, abs=0.15)


def cards(count, gigabytes, **options):
    machine = Machine(3e14, 2e10, 1e-5, ("",) * count)
    return Capacity("cuda:0", gigabytes * 10**9, machine, Placement("cpu:1", **options))


def test_a_job_that_cannot_fit_is_told_the_numbers_and_the_options():
    job = PreviewConfig(), PREVIEW_GRID, [750, 750]
    cards(8, 80, weights="replicate").check_transformer(*job)
    cards(1, 32).check_transformer(*job)
    with pytest.raises(ValueError, match=r"896x512 needs about 12\d\.\d GB .*119\.4 GB of weights .* 80\.0 GB") as told:
        cards(2, 80, weights="replicate").check_transformer(*job)
    assert "set weights to stream (" in str(told.value) and "use 4 such GPUs" in str(told.value)
    with pytest.raises(ValueError, match=r"refiner at 1920x1088 .* with stream.* use 3 such GPUs"):
        cards(1, 20).check_transformer(RefinerConfig(), REFINER_GRID, [500, 500])
    with pytest.raises(ValueError, match=r"decoder at 1920x1088 needs about 14\.0 GB"):
        cards(8, 12).check_decoder(TurboConfig(), REFINER_GRID)
