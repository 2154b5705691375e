"""Bad arguments to `splitreel worker`. These need no second host."""

import pytest

from splitreel.cli.main import main


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--main 10.77.0.1", "Say where this host keeps its models"),
        ("--main 10.77.0.1:99999 --models .", "must be the cluster's IPv4 address"),
        ("--main 10.77.0.1 --models missing", "missing is not a folder"),
        ("--main 10.77.0.1 --comfyui .", "is not ComfyUI's folder"),
    ],
)
def test_a_bad_argument_is_named(monkeypatch, tmp_path, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert main(["worker", "--name", "attic", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_it_must_run_under_torchrun(capsys):
    assert main(["worker", "--name", "attic", "--main", "10.77.0.1"]) == 2
    assert "Start workers with torchrun" in capsys.readouterr().err
