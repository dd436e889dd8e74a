"""What the driver keeps so that any replica can become equal to its own trainer."""

import pickle
from collections import deque
from itertools import islice
from typing import Any

import ray

from covey.cluster.transfer import Snapshot
from covey.run.protocols import Distributable


class UpdateLog:
    def __init__(self, trainer: Distributable) -> None:
        self._trainer, self.checksum = trainer, trainer.checksum()
        self.updates = 0  # since this process began
        self._news: deque[bytes] = deque()
        self._snapshot: Any = None

    def record(self, oldest: int) -> None:
        """The trainer's latest update. No replica has had fewer than `oldest`."""
        self._news.append(pickle.dumps(self._trainer.last_update))
        self.updates, self.checksum, self._snapshot = self.updates + 1, self._trainer.checksum(), None
        while len(self._news) > self.updates - oldest:
            self._news.popleft()

    def since(self, updates: int) -> list[bytes]:
        return [*islice(self._news, len(self._news) - (self.updates - updates), None)]

    def snapshot(self) -> Any:
        """A reference to it in Ray's store, from which each node fetches it once."""
        if self._snapshot is None:
            self._snapshot = ray.put(Snapshot.of(self._trainer.model(), self._trainer.state()))
        return self._snapshot
