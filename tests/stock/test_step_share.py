"""Real CUDA graphs give the eager bits. The benchmark's table is printed for `make gpu-check`'s report."""

import pytest

from splitreel.benchmarks import launch, step_share
from splitreel.benchmarks.harness import Settings


@pytest.mark.comfyui
@pytest.mark.parametrize(
    "devices", [pytest.param("0", marks=pytest.mark.gpu), pytest.param("cpu:1", marks=pytest.mark.release)]
)
def test_each_share_of_a_step_is_replayed_with_its_eager_bits(devices, capsys):
    rows = [step_share.Share(**row) for row in launch._run("step_share", Settings(devices, repeats=5), True)]
    with capsys.disabled():
        print(f"\n{step_share.as_text(rows)}")
    assert {row.ranks for row in rows} == {1, 2, 4, 8}
    assert [row for row in rows if row.fault or not row.graph_bytes] == []
