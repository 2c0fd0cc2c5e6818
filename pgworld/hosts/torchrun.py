"""The host whose ranks are the processes of a torchrun job, each of which runs the same script."""

import contextlib
import functools
import io
import itertools
import os
import pickle
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pgworld.errors import RankExitError, UsageError
from pgworld.hosts import meeting
from pgworld.hosts.base import Job, Sink
from pgworld.hosts.remote import Order, RemoteHost
from pgworld.hosts.worker.desk import Desk
from pgworld.hosts.worker.worker import Placement
from pgworld.isolation.copies import Survey
from pgworld.options import Options

_worlds = itertools.count()
_in_use = threading.Lock()
_LONGEST_WAIT = timedelta(days=20)
"""Ranks finish at their own pace, and one that has gone closes its connections."""


@functools.cache
def _job_store() -> Any:
    store, _, _ = next(dist.rendezvous("env://"))
    # The agent's store outlives a restart of the job.
    return dist.PrefixStore(f"pgworld/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class TorchrunHost(RemoteHost):
    """Each process gives the order to its own rank, and then they all exchange their answers."""

    def __init__(self, options: Options, namespace: dict[str, Any] | None) -> None:
        self._rank, self._desk, self._serving = int(os.environ["RANK"]), Desk(), False
        super().__init__(options, namespace, [self._rank])
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("with host='torchrun' the caller is a rank, and so must be the main thread")
        if not _in_use.acquire(blocking=False):
            raise UsageError(
                "with host='torchrun' the caller is a rank, so close one world before starting another"
            )
        self._undo = contextlib.ExitStack()
        self._undo.callback(_in_use.release)
        try:
            self._join()
        except BaseException:
            self.close()
            raise

    def _join(self) -> None:
        size, store = self.options.world_size, dist.PrefixStore(str(next(_worlds)), _job_store())
        variables, folder = {}, None
        if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
            variables = meeting.interface_variables(meeting.LOOPBACK_INTERFACE)
            if self._rank == 0:
                store.set("folder", self._undo.enter_context(meeting.folder()))
            folder = store.get("folder").decode()
        # The answers travel apart from the program's groups, which a failed run leaves cut.
        with meeting.environment(variables):
            self._peers = dist.ProcessGroupGloo(
                dist.PrefixStore("answers", store), self._rank, size, _LONGEST_WAIT
            )
        self._undo.callback(delattr, self, "_peers")
        self._ask("start", Placement(self.options, self._rank, store, folder, variables))
        self._connect()

    def _run_orders(self, job: Job) -> dict[int, Order]:
        if job.function is None:
            return super()._run_orders(job)
        # The function is here already. What it is passed is the rank's own, as on every host.
        survey = Survey((job.args, job.kwargs))
        args, kwargs = survey.copy({}) if survey.owned else survey.root
        return {
            self._rank: ("run", self._runs + 1, job.ranks, functools.partial(job.function, *args, **kwargs))
        }

    def _exchange(
        self, orders: dict[int, Order], sink: Sink | None = None
    ) -> tuple[dict[int, bytes | BaseException], BaseException | None]:
        order = orders[self._rank]
        if self._serving:
            raise UsageError("cannot use a world from inside one of its ranks")
        self._serving = True
        try:
            with _routed(self._rank, sink):
                answer = self._desk.serve(*order)
        finally:
            self._serving = False
        answers: dict[int, bytes | BaseException] = {}
        for rank, message in self._share(pickle.dumps((order[0], answer))).items():
            its_order, answers[rank] = (
                pickle.loads(message) if message else (order[0], RankExitError.of(rank, None))
            )
            if its_order != order[0]:
                raise UsageError(
                    f"with host='torchrun' every process must use the world alike, but rank {self._rank} "
                    f"asked it to {order[0]} and rank {rank} to {its_order}"
                )
        return answers, None

    def _share(self, own: bytes) -> dict[int, bytes | None]:
        """Each rank's message, or None if it has gone. A collective could not say which one had."""
        found: dict[int, bytes | None] = dict.fromkeys(range(self.options.world_size))
        with torch.device("cpu"):
            sizes = self._swap(
                torch.tensor([len(own)]), {r: torch.tensor([0]) for r in found if r != self._rank}
            )
            buffers = {rank: torch.empty(int(size), dtype=torch.uint8) for rank, size in sizes.items()}
            messages = self._swap(torch.frombuffer(bytearray(own), dtype=torch.uint8), buffers)
        return found | {rank: data.numpy().tobytes() for rank, data in messages.items()} | {self._rank: own}

    def _swap(self, own: torch.Tensor, buffers: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        pending, filled = {}, {}
        for rank, buffer in buffers.items():
            with contextlib.suppress(RuntimeError):
                pending[rank] = self._peers.recv([buffer], rank, 0), self._peers.send([own], rank, 0)
        for rank, handles in pending.items():
            with contextlib.suppress(RuntimeError):
                for handle in handles:
                    handle.wait()
                filled[rank] = buffers[rank]
        return filled

    def assign(self, name: str, values: dict[int, Any]) -> None:
        parcel = self._lenders[self._rank].pack({f"the value for {name}": values.get(self._rank)})
        self._ask("assign", name, parcel, self._rank in values)

    def close(self) -> None:
        with self._undo:
            self._desk.serve("close")
            super().close()


class _Stream(io.TextIOBase):
    def __init__(self, rank: int, name: str, sink: Sink) -> None:
        self._rank, self._name, self._sink = rank, name, sink

    def write(self, text: str) -> int:
        self._sink(self._rank, self._name, text)
        return len(text)


@contextlib.contextmanager
def _routed(rank: int, sink: Sink | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if sink is not None:
            stack.enter_context(contextlib.redirect_stdout(_Stream(rank, "stdout", sink)))
            stack.enter_context(contextlib.redirect_stderr(_Stream(rank, "stderr", sink)))
        yield
