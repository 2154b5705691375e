"""The settings file that names clusters. It is the only source of addresses: a workflow gives just a name."""

from __future__ import annotations

import ipaddress
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .devices import MAX_WORKERS

MAIN_HOST = "main"

FORMAT_VERSION = 1
DEFAULT_PORT = 29650


@dataclass(frozen=True)
class Cluster:
    name: str
    address: str  # of the caller's host, on the private network
    port: int
    devices: str  # on the caller's host
    hosts: tuple[tuple[str, int], ...]  # each further host's name and number of workers


def read_cluster(path: Path, name: str) -> Cluster:
    """The cluster called `name`, in any letter case."""
    clusters = _read_clusters(path)
    for known, fields in clusters.items():
        if " ".join(known.lower().split()) == name:
            try:
                return _cluster(known, fields)
            except ValueError as error:
                raise ValueError(f'The cluster "{known}" in {path} is malformed: {error}.') from None
    raise ValueError(f'There is no cluster "{name}" in {path}. It names {", ".join(clusters) or "none"}.')


def _read_clusters(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json recognises UTF-8, UTF-16 and their byte-order marks.
        settings = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except FileNotFoundError:
        raise ValueError(f"No cluster is set up: {path} does not exist. See docs/clusters.md.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}.") from None
    version = settings.get("version") if isinstance(settings, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, which needs a newer Splitreel. Update it.")
    if version != FORMAT_VERSION or not isinstance(settings.get("clusters"), dict):
        raise ValueError(f'{path} must hold {{"version": {FORMAT_VERSION}, "clusters": {{...}}}}.')
    return settings["clusters"]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for key, _ in pairs:
        if key.lower() in seen:
            raise ValueError(f'"{key}" appears twice')
        seen.add(key.lower())
    return dict(pairs)


def _cluster(name: str, fields: Any) -> Cluster:
    if not isinstance(fields, dict):
        raise ValueError('it must be an object with "address" and "hosts"')
    if unknown := sorted(set(fields) - {"address", "port", "devices", "hosts"}):
        raise ValueError(f'"{unknown[0]}" is not one of address, port, devices and hosts')
    try:
        address = ipaddress.IPv4Address(str(fields.get("address")).strip())
    except ValueError:
        address = None
    if address is None or address.is_unspecified:
        raise ValueError(f'"address" must be this host\'s own IPv4 address, not {json.dumps(fields.get("address"))}')
    port, devices, hosts = fields.get("port", DEFAULT_PORT), fields.get("devices", "auto"), fields.get("hosts")
    if type(port) is not int or not 1 <= port <= 65535:
        raise ValueError(f'"port" must be a number from 1 to 65535, not {json.dumps(port)}')
    if not isinstance(devices, str):
        raise ValueError(f'"devices" must be text such as "auto" or "0,1", not {json.dumps(devices)}')
    if not isinstance(hosts, dict) or not hosts:
        raise ValueError('"hosts" must give each further host\'s number of workers, such as {"attic": 2}')
    for host, workers in hosts.items():
        if host.strip().lower() == MAIN_HOST:
            raise ValueError(f'"{MAIN_HOST}" is the name of this host, so call the further host something else')
        if type(workers) is not int or not 1 <= workers <= MAX_WORKERS:
            raise ValueError(f'the host "{host}" needs 1 to {MAX_WORKERS} workers, not {json.dumps(workers)}')
    return Cluster(name, str(address), port, devices, tuple((host.strip().lower(), n) for host, n in hosts.items()))
