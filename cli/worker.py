"""`splitreel worker`, which torchrun starts once per device on each further host of a cluster."""

from __future__ import annotations

import argparse
import ipaddress
import logging
import os
from pathlib import Path

import torch

from ..parallel.variables import variables
from ..workers.caller.clusters import DEFAULT_PORT
from ..workers.caller.devices import parse_devices
from ..workers.worker.boot import end_with
from ..workers.worker.remote import Seat, serve_remotely


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", required=True, help="this host's name in the main host's clusters.json")
    parser.add_argument(
        "--main", required=True, metavar="ADDRESS[:PORT]", help=f"the cluster's address (default port: {DEFAULT_PORT})"
    )
    parser.add_argument(
        "--models", type=Path, action="append", default=[], metavar="DIR", help="a models folder; may be repeated"
    )
    parser.add_argument(
        "--comfyui", type=Path, metavar="DIR", help="this host's ComfyUI, for stock graphs; its models folder is used"
    )
    parser.add_argument("--devices", default="auto", metavar="D", help='GPUs such as "0,2", or "cpu" (default: auto)')


def run(args: argparse.Namespace) -> int:
    if "LOCAL_RANK" not in variables:
        raise ValueError("Start workers with torchrun, as docs/clusters.md shows.")
    index, workers = int(variables["LOCAL_RANK"]), int(variables["LOCAL_WORLD_SIZE"])
    seat = Seat(args.name.strip().lower(), index, workers, _device(args.devices, index, workers))
    address, comfyui = _address(args.main), args.comfyui and args.comfyui.expanduser().resolve()
    if comfyui and not (comfyui / "comfy").is_dir():
        raise ValueError(f"--comfyui {comfyui} is not ComfyUI's folder, the one that holds main.py.")
    roots = [folder.expanduser().resolve() for folder in args.models]
    if missing := [folder for folder in roots if not folder.is_dir()]:
        raise ValueError(f"--models {missing[0]} is not a folder.")
    roots += [comfyui / "models"] if comfyui else []
    if not roots:
        raise ValueError("Say where this host keeps its models, with --models DIR or --comfyui DIR.")
    # The pool has a rendezvous of its own. Left set, this makes torch look for torchrun's store in its place.
    variables.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    logging.getLogger("splitreel").setLevel(logging.INFO)
    end_with(os.getppid())
    serve_remotely(address, seat, list(map(str, roots)), {"comfyui": str(comfyui)} if comfyui else {})


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().partition(":")
    try:
        if 0 < int(port or DEFAULT_PORT) < 65536:
            return str(ipaddress.IPv4Address(host)), int(port or DEFAULT_PORT)
    except ValueError:
        pass
    raise ValueError(f'--main "{text}" must be the cluster\'s IPv4 address, such as 10.0.0.1 or 10.0.0.1:29650.')


def _device(text: str, index: int, workers: int) -> torch.device:
    devices = parse_devices(text)
    if devices[0].gpu is None:
        return torch.device("cpu")
    if workers > len(devices):
        raise ValueError(f"torchrun starts {workers} workers for {len(devices)} GPU(s). Lower --nproc-per-node.")
    return torch.device(str(devices[index]))
