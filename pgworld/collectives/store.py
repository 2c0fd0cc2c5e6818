"""The key-value store behind a world's groups. Waiting for a key gives up the turn."""

from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from pgworld.scheduler import Strand, Wait, current


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class Store(dist.Store):
    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}
        self._waiting: dict[Strand, None] = {}
        self._usual_timeout = self.timeout
        """Unless the program sets another, a wait in vain is reported as a deadlock."""

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = _bytes(value)
        for strand in self._waiting:
            strand.scheduler.progress += 1
            strand.scheduler.wake(strand)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, 0)) + amount
        self.set(key, str(total))
        if not amount:
            self._let_others_run()
        return total

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        if self._values.get(key, b"") == _bytes(expected):
            self.set(key, desired)
        else:
            self._let_others_run()
        return self._values.get(key, _bytes(expected))

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def check(self, keys: list[str]) -> bool:
        return self._has(keys)() or self._let_others_run()

    def num_keys(self) -> int:
        return len(self._values)

    def clone(self) -> "Store":
        return self

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        present, strand = self._has(keys), current()
        timeout = timeout or (None if self.timeout == self._usual_timeout else self.timeout)
        if strand is not None and not present():
            self._waiting[strand] = None
            try:
                subject = (
                    f"waits for {', '.join(repr(key.rpartition('/')[2]) for key in keys[:3])} in the store"
                )
                strand.scheduler.wait_until(
                    strand, present, Wait.PEERS, subject, timeout.total_seconds() if timeout else None
                )
            finally:
                del self._waiting[strand]
        if not present():
            raise dist.DistStoreError(f"wait timeout: no rank set {keys} in the store")

    def _has(self, keys: list[str]) -> Callable[[], bool]:
        return lambda: all(key in self._values for key in keys)

    def _let_others_run(self) -> bool:
        if strand := current():
            strand.scheduler.poll(strand, "polls the store")
        return False
