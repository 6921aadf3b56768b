"""Whole messages over one worker's socket."""

import functools
import pickle
import select
import socket
import struct
import threading
from typing import Any

_LENGTH = struct.Struct("<Q")
_RECEIVE_BYTES = 2**18
_DRAIN_INTERVAL_MS = 100
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """On a non-blocking socket it never waits, and what a killed sender left half written is never seen.

    Any thread may send.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._landing = memoryview(bytearray(_RECEIVE_BYTES))
        self._received = bytearray()
        self._unsent = bytearray()
        self._lock = threading.Lock()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            was_draining = bool(self._unsent)
            self._unsent += _LENGTH.pack(len(data))
            self._unsent += data
            if not was_draining and not self._flush():
                drain = functools.partial(self._drain, self._socket.fileno())
                threading.Thread(target=drain, name="planned_fetch-send", daemon=True).start()

    def _flush(self) -> bool:
        """Whether nothing is left to send."""
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, _SEND_FLAGS)]
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()  # One end has gone, which `receive` will report.
        return True

    def _drain(self, descriptor: int) -> None:
        """What the socket had no room for must reach the worker while the trainer is busy."""
        poller = select.poll()
        poller.register(descriptor, select.POLLOUT)
        while True:
            poller.poll(_DRAIN_INTERVAL_MS)
            with self._lock:
                if self._flush():
                    return

    def receive(self) -> list[Any] | None:
        """The messages that one read completes, or None once the other end has gone."""
        try:
            count = self._socket.recv_into(self._landing)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        if not count:
            return None
        received, messages = self._received, []
        received += self._landing[:count]
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            messages.append(pickle.loads(received[_LENGTH.size : end]))
            del received[:end]
        return messages
