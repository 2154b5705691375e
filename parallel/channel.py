"""The socket between the caller and one worker."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import secrets
import socket
import struct
import sys
import threading
from typing import Any

import torch

from .packet import Packet, unpack

_PREFIX = struct.Struct("!4sIQ")  # mark, header bytes, payload bytes
_MARK = b"SRL1"
_MAX_HEADER = 1 << 28

Address = str | tuple[str, int]


def listen_locally() -> tuple[socket.socket, Address]:
    """A listener with no fixed name that other hosts cannot reach, and that leaves no file."""
    if sys.platform != "linux":
        listener = socket.create_server(("127.0.0.1", 0))
        return listener, listener.getsockname()
    address = f"\0splitreel-{secrets.token_hex(8)}"
    return socket.create_server(address, family=socket.AF_UNIX), address  # type: ignore[arg-type]


def connect(address: Address | list[Any], timeout: float) -> Channel:
    if not isinstance(address, str):
        return Channel(socket.create_connection((address[0], address[1]), timeout))
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    connection.connect(address)
    return Channel(connection)


class Channel:
    """Sending never blocks, so a stopped peer cannot hold up the sender. One thread at a time may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._local = connection.family != socket.AF_INET
        connection.settimeout(None)
        if not self._local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.bytes_received = 0
        self._outbox: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="splitreel-send", daemon=True)
        self._writer.start()

    def send(self, message: Any) -> None:
        self._outbox.put(message if isinstance(message, Packet) else Packet(message))

    def receive(self, most_bytes: int | None = None) -> Any:
        """The next message. Raises OSError once the peer is gone, or if it does not speak this protocol."""
        start, fds = b"", list[int]()
        if self._local:
            start, fds, _, _ = socket.recv_fds(self.socket, _PREFIX.size, 1)
        try:
            mark, header_size, size = _PREFIX.unpack(start + self._read(bytearray(_PREFIX.size - len(start))))
            if mark != _MARK or header_size > _MAX_HEADER or (most_bytes and header_size + size > most_bytes):
                raise ConnectionError("the peer is not a Splitreel process")
            header = self._read(bytearray(header_size))
            if fds:  # a private mapping: what one receiver writes, no other sees
                memory = torch.from_file(f"/proc/self/fd/{fds[0]}", shared=False, size=size, dtype=torch.uint8)
            else:
                memory = torch.empty(size, dtype=torch.uint8, device="cpu")
                self._read((ctypes.c_ubyte * size).from_address(memory.data_ptr()))
            return unpack(header, memory)
        finally:
            for fd in fds:
                os.close(fd)

    def close(self, flush_seconds: float = 0.0) -> None:
        self._outbox.put(None)
        self._writer.join(flush_seconds)
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, buffer: Any) -> Any:
        view = memoryview(buffer).cast("B")
        while len(view):
            count = self.socket.recv_into(view)
            if count == 0:
                raise ConnectionError("the connection closed")
            self.bytes_received += count
            view = view[count:]
        return buffer

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the receiving side reports a lost peer
            while (packet := self._outbox.get()) is not None:
                prefix = _PREFIX.pack(_MARK, len(packet.header), packet.size)
                if self._local and packet.fd is not None:
                    sent = socket.send_fds(self.socket, [prefix], [packet.fd])
                    self.socket.sendall(prefix[sent:] + packet.header)
                else:
                    self.socket.sendall(prefix + packet.header)
                    self.socket.sendall(packet.payload)
                del packet
