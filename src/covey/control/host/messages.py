"""Messages between the trainer and a worker, which hold no second copy of a large array on either side."""

import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

_PIECE = 2**20  # bytes. A connection gathers each piece in memory of its own before it hands it over.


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
