"""The whole-prompt benchmark at its tiny size. Nothing here depends on how fast anything ran."""

import pytest

from splitreel.benchmarks.harness import Settings
from splitreel.benchmarks.launch import run_benchmark

pytestmark = [pytest.mark.comfyui, pytest.mark.release]


def test_every_familys_whole_prompt_equals_stock_and_has_its_stages():
    rows = run_benchmark("whole_prompt", Settings("cpu:2", repeats=1, tiny=True))
    launched = {row.job: row for row in rows if row.contender == "2 workers"}
    wholes = [row for job, row in launched.items() if job.endswith("whole prompt")]
    assert len(wholes) >= 3
    for whole in wholes:
        assert whole.error <= 1e-4 and whole.note == ""
        stages = [launched[f"{whole.job}, {stage}"] for stage in ("text", "first stage", "decode")]
        assert 0 < sum(stage.seconds for stage in stages) < whole.seconds
