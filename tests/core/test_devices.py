"""What users type in `devices` and in clusters.json."""

import json

import pytest

from splitreel.workers.caller.clusters import read_cluster
from splitreel.workers.caller.config import ParallelConfig
from splitreel.workers.caller.devices import cluster_name, parse_devices

HOME = {"address": "10.0.0.1", "hosts": {"Attic": 2}}


@pytest.mark.parametrize(
    ("text", "num_gpus", "expected"),
    [
        ("auto", 3, "cuda:0 cuda:1 cuda:2"),
        (" AUTO ", 0, "cpu"),
        ("0,2", 4, "cuda:0 cuda:2"),
        ("2 , 0,", 4, "cuda:2 cuda:0"),
        ("CUDA:0, cuda: 1", 2, "cuda:0 cuda:1"),
        ("0\uff0c1\n", 2, "cuda:0 cuda:1"),
        ("0,0", 1, "cuda:0 cuda:0"),
        ("Cpu : 3,", 2, "cpu cpu cpu"),
    ],
)
def test_devices(text, num_gpus, expected):
    assert " ".join(map(str, parse_devices(text, num_gpus))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,2", "names GPU 2, but only GPUs 0 to 1 are visible"),
        ("-1", "not understood"),
        ("0,,1", "not understood"),
        ("0,cpu", "not understood"),
        ("10.0.0.1:29650", "not understood"),
        ("cpu:0", "Use 1 to"),
        ("cpu:100000", "Use 1 to"),
        ("0," * 9, "too many workers"),
    ],
)
def test_bad_devices(text, message):
    with pytest.raises(ValueError, match=message):
        parse_devices(text, 2)


@pytest.mark.parametrize("option", ["weights", "layout", "kernel"])
def test_an_unknown_option_lists_the_known_ones(option):
    with pytest.raises(ValueError, match=r'"fastest" is not known. Use .*auto'):
        ParallelConfig("cpu:1", **{option: "fastest"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_cluster_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    text = json.dumps({"version": 1, "clusters": {"Büro": HOME}}, indent=2, ensure_ascii=False)
    (tmp_path / "clusters.json").write_bytes(text.replace("\n", line_end).encode(encoding))
    cluster = read_cluster(tmp_path / "clusters.json", cluster_name(" Cluster: BÜRO "))
    assert (cluster.address, cluster.port, cluster.devices, cluster.hosts) == (
        "10.0.0.1",
        29650,
        "auto",
        (("attic", 2),),
    )


def settings(**changes):
    return json.dumps({"version": 1, "clusters": {"home": HOME | changes}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot be read as JSON"),
        (settings()[:-9], "cannot be read as JSON.*line 1"),
        ("[]", "must hold"),
        ('{"version": 2, "clusters": {}}', "format version 2.*newer Splitreel"),
        ('{"version": 1, "clusters": {"a": {}, "A": {}}}', "appears twice"),
        (settings().replace("home", "work"), 'no cluster "home".*It names work'),
        (settings(address="0.0.0.0"), "own IPv4 address"),
        (settings(address="gpu.example"), "own IPv4 address"),
        (settings(port="80"), '"port" must be a number'),
        (settings(hosts={}), '"hosts" must give'),
        (settings(hosts={"attic": 0}), '"attic" needs 1 to'),
        (settings(hosts={"main": 1}), '"main" is the name of this host'),
        (settings(adress="10.0.0.1"), '"adress" is not one of'),
    ],
)
def test_a_malformed_settings_file_is_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "clusters.json").write_text(text)
    with pytest.raises(ValueError, match=message) as refusal:
        read_cluster(tmp_path / "clusters.json", "home")
    assert "clusters.json" in str(refusal.value)


def test_devices_cannot_supply_an_address(tmp_path, monkeypatch):
    (tmp_path / "clusters.json").write_text(settings())
    monkeypatch.setenv("SPLITREEL_CLUSTERS", str(tmp_path / "clusters.json"))
    with pytest.raises(ValueError, match="There is no cluster"):
        ParallelConfig("cluster:10.0.0.1:29650")
