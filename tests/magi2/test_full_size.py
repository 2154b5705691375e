"""The released widths and token counts on the meta device: the calculated costs against what the code really does."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from splitreel.models.magi2.budget import (
    MODES,
    Site,
    check_decoder,
    check_transformer,
    decoder_footprint,
    plan_call,
    preview_footprint,
    refiner_footprint,
)
from splitreel.models.magi2.config import PreviewConfig, RefinerConfig
from splitreel.models.magi2.costs import preview_workload, refiner_workload
from splitreel.models.magi2.experts import share_experts
from splitreel.models.magi2.preview import Preview
from splitreel.models.magi2.refiner import Refiner
from splitreel.models.magi2.split import preview_samples, run_preview, run_refiner
from splitreel.models.magi2.turbo import TurboConfig, TurboDecoder
from splitreel.parallel.attention.chooser import Kernels
from splitreel.parallel.layout import Layout, Mesh
from splitreel.parallel.topology import Topology
from support.magi2_dry import Meter, lone_rank, step_cost

META = torch.device("meta")
PREVIEW_GRID, REFINER_GRID = (32, 32, 56), (63, 68, 120)
# Inputs are on the CPU, as they arrive on a worker.
TEXT = torch.empty(500, 5120, dtype=torch.bfloat16)
TOKENS = 57344 + 250 + 500


def assert_costs(meter, group, cost, footprint):
    sent = group.traffic.bytes_sent
    experts = sent["experts_in"] + sent["experts_out"]
    assert meter.flops * group.size == pytest.approx(cost.flops, rel=0.03)
    assert experts == pytest.approx(cost.expert_bytes, rel=0.001)
    assert sum(sent.values()) - experts == pytest.approx(cost.attention_bytes, rel=0.001)
    assert meter.peak <= footprint.working <= 1.35 * meter.peak


@pytest.mark.parametrize("layout", [Layout(), Layout(ulysses=8), Layout(2, 2, 2)], ids=str)
@pytest.mark.release
def test_a_540p_preview_step_costs_what_is_calculated(layout, monkeypatch):
    monkeypatch.setattr("splitreel.models.magi2.experts.has_grouped_kernel", lambda device: True)  # it reads no value
    config = replace(PreviewConfig(), num_layers=2, modal_layers=(0,), expert_layers=(1,))
    group = lone_rank(layout.workers, META)
    with META:
        model = Preview(config, share=share_experts(config, group.size)[0]).requires_grad_(False)
    video, audio, image = torch.empty(48, *PREVIEW_GRID), torch.empty(250, 64), torch.empty(48, 1, 3, 3)
    samples = preview_samples(video, audio, {"texts": [TEXT[10:]] * 2, "images": [image], "markers": [TEXT[0]]})
    with Meter("meta") as meter:
        run_preview(model, samples, 500, group, Mesh.of(group, layout), Kernels(check=False))
    cost = step_cost(preview_workload(config, TOKENS), layout, config)
    assert_costs(meter, group, cost, preview_footprint(config, 2 * TOKENS, layout, META))


@pytest.mark.parametrize("layout", [Layout(), Layout(ulysses=8), Layout(ring=2, ulysses=2)], ids=str)
@pytest.mark.release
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


def cards(count, gigabytes, **wishes):
    return Site(torch.device("cuda", 0), gigabytes * 10**9, Topology(3e14, 2e10, 1e-5, ("",) * count), **wishes)


def test_a_job_that_cannot_fit_is_told_the_numbers_and_the_options():
    preview, refiner = (PreviewConfig(), PREVIEW_GRID, [750, 750]), (RefinerConfig(), REFINER_GRID, [500, 500])
    check_transformer(*preview, cards(8, 80, weights="replicate"))
    check_transformer(*preview, cards(1, 32))
    with pytest.raises(ValueError, match=r"896x512 needs about 12\d\.\d GB .*119\.4 GB of weights .* 80\.0 GB") as told:
        check_transformer(*preview, cards(2, 80, weights="replicate"))
    assert "set weights to stream (" in str(told.value) and "use 4 such GPUs" in str(told.value)
    with pytest.raises(ValueError, match=r"refiner at 1920x1088 .* with stream.* use 3 such GPUs"):
        check_transformer(*refiner, cards(1, 20))
    with pytest.raises(ValueError, match="You can set layout to auto"):
        check_transformer(*refiner, cards(2, 25, layout="batch"))
    with pytest.raises(ValueError, match=r"decoder at 1920x1088 needs about 14\.0 GB"):
        check_decoder(TurboConfig(), REFINER_GRID, cards(8, 12))


def test_auto_gives_up_a_worker_for_each_branch_where_that_would_not_fit():
    roomy, tight = (plan_call(RefinerConfig(), REFINER_GRID, [500, 500], cards(2, size)) for size in (48, 25))
    assert (roomy.layout.batch, tight.layout.ulysses) == (2, 2)


def test_the_manual_gives_the_calculated_memory():
    manual = (Path(__file__).parents[2] / "docs" / "magi2.md").read_text(encoding="utf-8")

    def row(ranks, footprints):
        cells = [f"{footprint.total(mode) / 1e9:.1f}" for footprint in footprints for mode in MODES]
        return f"| {' | '.join([str(ranks), *cells])} |"

    previews, refiners = [], []
    for ranks in (1, 2, 4, 8):
        layouts = Layout(ulysses=ranks), Layout(batch=min(ranks, 2), ulysses=max(ranks // 2, 1))
        tokens = [2 * (cells + 750) for cells in (14336, 57344)]
        previews.append(row(ranks, [preview_footprint(PreviewConfig(), n, layouts[0], META) for n in tokens]))
        refiners.append(row(ranks, [refiner_footprint(RefinerConfig(), REFINER_GRID, 500, x, META) for x in layouts]))
    grids = (32, 16, 28), PREVIEW_GRID, REFINER_GRID
    decoder = [f"{decoder_footprint(TurboConfig(), grid, META).working / 1e9:.1f}" for grid in grids]
    for text in (
        "\n".join(previews),
        "\n".join(refiners),
        "{} GB at 272p, {} at 540p and {} at 1080p".format(*decoder),
    ):
        assert text in manual, f"docs/magi2.md should say:\n{text}"
