"""Messages between the trainer and a worker, without a second copy of a large array on either side."""

import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

# Large arrays travel in pieces of this many bytes, because a connection buffers each piece in its own memory.
_PIECE = 2**20


def send(connection: Connection, message: Any) -> None:
    large: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes > _PIECE:
            large.append(raw)
        return raw.nbytes <= _PIECE

    rest = pickle.dumps(message, protocol=5, buffer_callback=in_band)
    connection.send((rest, [raw.nbytes for raw in large]))
    for raw in large:
        for start in range(0, raw.nbytes, _PIECE):
            connection.send_bytes(raw[start : start + _PIECE])


def receive(connection: Connection) -> Any:
    rest, sizes = connection.recv()
    large = [np.empty(size, np.uint8).data for size in sizes]
    for raw in large:
        for start in range(0, raw.nbytes, _PIECE):
            connection.recv_bytes_into(raw, start)
    return pickle.loads(rest, buffers=large)
