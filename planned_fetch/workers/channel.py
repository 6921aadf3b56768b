"""Whole messages over one worker's socket."""

import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")
_RECEIVE_BYTES = 2**18
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """On a non-blocking socket it never waits, and what a killed sender left half written is never seen."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._landing = memoryview(bytearray(_RECEIVE_BYTES))
        self._received = bytearray()
        self._unsent = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent += _LENGTH.pack(len(data))
        self._unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, _SEND_FLAGS)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # The other end has gone, which `receive` will report.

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
