"""A rank that has a process to itself. Its host gives it orders, each of which is a method's name."""

import contextlib
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from pgworld.collectives import groups, recording
from pgworld.collectives.backend import backend_class
from pgworld.errors import BackendUnavailableError, UsageError
from pgworld.failures import linked, without_own_frames
from pgworld.hosts import meeting
from pgworld.hosts.shipping import exceptions
from pgworld.hosts.shipping.pickling import PeerPickler, Remote, ResultPickler, refusal
from pgworld.hosts.shipping.scopes import Parcel, Scopes, Variable, importable
from pgworld.hosts.worker import models
from pgworld.hosts.worker.connections import Connections
from pgworld.hosts.worker.kernels import Kernels
from pgworld.hosts.worker.ledger import Ledger
from pgworld.hosts.worker.notices import FolderBoard, StoreBoard
from pgworld.hosts.worker.standing import Verdict
from pgworld.hosts.worker.watch import Watch
from pgworld.isolation import generators
from pgworld.isolation.namespace import starting_names
from pgworld.options import Options
from pgworld.patching import Patches
from pgworld.per_rank import safe_repr
from pgworld.scheduler import Unwind

_RETURN_ADVICE = "It cannot leave the rank's process; take from it what you need, such as a state_dict()."


@dataclass
class Placement:
    """Where a rank is, and how it finds the others."""

    options: Options
    rank: int
    store: Any
    """A `Store`, or the address and port of one."""
    folder: str | None = None
    """If all ranks are on one machine: a folder that they share."""
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class Report:
    """How a rank's part in a run went. `result` and `error` are pickled."""

    result: bytes | None = None
    shown_as: Remote | None = None
    error: bytes | None = None
    unwound_at: list[exceptions.Place] | None = None
    stack: str = ""
    verdict: Verdict | None = None
    broken: bool = False
    worked: float | None = None
    calls: list[tuple[Any, ...]] = field(default_factory=list)
    call_count: int = 0
    refused: set[Variable] = field(default_factory=set)
    """The caller's variables of which the rank could not get a copy."""


class Worker:
    def __init__(self, placement: Placement) -> None:
        self.options, self.rank = options, rank = placement.options, placement.rank
        if groups.members:
            raise UsageError("this process has a world of threads open; close that before it becomes a rank")
        self._patches, self._undo = Patches(), contextlib.ExitStack()
        with contextlib.ExitStack() as undo:
            undo.enter_context(_borrowed_process(placement))
            if placement.folder:  # The process that made it may not live to remove it.
                undo.callback(shutil.rmtree, placement.folder, ignore_errors=True)
            backend, store = backend_class(options).torch_backend(options), placement.store
            if not isinstance(store, dist.Store):
                store = dist.TCPStore(*store, wait_for_workers=False)
            # A store serves one call at a time, and the program's may block.
            own_store = dist.PrefixStore("pgworld", store.clone())
            board = FolderBoard(placement.folder) if placement.folder else StoreBoard(own_store)
            self._ledger = Ledger(options, board, lambda entries: self._watch.dispute(entries))
            self._connections = Connections(options, rank, backend, store, self._ledger)
            undo.callback(self._connections.close)
            self._watch: Watch = Watch(
                rank, options.world_size, own_store, self._ledger, self._connections.cut
            )
            undo.callback(self._watch.close)
            undo.callback(self._patches.undo)
            self._kernels = Kernels(self._connections, self._ledger)
            self._kernels.install(self._patches)
            self._connections.install(self._patches)
            self._patches.set(recording, "process_endpoint", self._ledger)
            self._scopes = Scopes(starting_names(rank, options.world_size))
            undo.callback(self._scopes.close)
            self._seeded = False
            self._undo = undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def inventory(self) -> Any:
        self._connections.cut()
        return self._connections.inventory(), models.stages() if self._ledger.run else []

    def connect(self, epoch: int, inventories: dict[int, Any]) -> None:
        self._ledger.start_over(epoch)
        self._watch.start_over()
        self._kernels.start_over()
        self._connections.reconnect({rank: groups for rank, (groups, _) in inventories.items()})
        if self._ledger.run:
            models.repair(stage for _, stages in inventories.values() for stage in stages)

    def run(self, number: int, ranks: Sequence[int], parcel: Parcel | Callable[[], Any]) -> Report:
        """A parcel holds code, or else a function, the names of its keywords, and all of its arguments."""
        report, ledger, watch = Report(), self._ledger, self._watch
        ledger.run = number
        ledger.waiting.clear()
        if self.rank not in ranks:
            with contextlib.suppress(Exception):  # The ranks that take part report it.
                if isinstance(parcel, Parcel):
                    self._open(parcel)
            report.refused = self._scopes.refused()
            return report
        with watch.watching(ranks, self.options.timeout):
            try:
                try:
                    self._perform(parcel, report)
                finally:
                    watch.armed = False
            except BaseException as error:
                places = [place for place in exceptions.places_of(error) if place[0] != contextlib.__file__]
                # A library may have turned the Unwind into an exception of its own.
                if isinstance(error, Unwind) or ledger.stopping:
                    report.unwound_at = places
                else:
                    watch.stop(Verdict("failure"))
                    report.error = self._dumps(self._scopes.explain(error))
                # A peer's cut may get here before this rank's own watch does.
                report.stack = watch.stack or "".join(traceback.format_tb(linked(without_own_frames(error))))
        report.verdict, report.refused = watch.verdict(), self._scopes.refused()
        report.broken = self._kernels.broken or ledger.stopping
        report.calls, report.call_count = ledger.take_trace()
        return report

    def _perform(self, parcel: Parcel | Callable[[], Any], report: Report) -> None:
        task, is_code = (parcel, False) if callable(parcel) else self._task(self._open(parcel))
        if not self._seeded:
            self._seeded = True
            generators.seed_rank(self.options.seed, self.rank)
        self._connections.provide_default_group()
        self._ledger.clock_origin = time.perf_counter()
        self._watch.arm()  # Only now, as the caller counts on the rank having taken all that it was sent.
        result = task()
        report.worked = time.perf_counter() - self._ledger.clock_origin
        if is_code and result is not None:
            with contextlib.suppress(Exception):
                report.shown_as = Remote(safe_repr(result))
        try:
            report.result = self._send(result, "the result")
        except UsageError:
            if report.shown_as is None:
                raise

    def _task(self, contents: list[Any]) -> tuple[Callable[[], Any], bool]:
        if len(contents) == 1:
            return lambda: [self._scopes.evaluate(code) for code in contents[0]][-1], True
        function, keywords, *arguments = contents
        count = len(arguments) - len(keywords)
        return partial(function, *arguments[:count], **dict(zip(keywords, arguments[count:]))), False

    def _open(self, parcel: Parcel) -> list[Any]:
        contents = self._scopes.open(parcel)
        self._scopes.publish(parcel.sent_modules, self._patches)
        return contents

    def _dumps(self, value: Any) -> bytes:
        pickler = PeerPickler() if self.options.host == "torchrun" else ResultPickler(self._scopes.stand_ins)
        return pickler.dumps(value)

    def _send(self, value: Any, label: str) -> bytes:
        try:
            return self._dumps(value)
        except Exception:
            raise refusal(value, label, self._dumps, _RETURN_ADVICE) from None

    def get(self, name: str, parcel: Parcel) -> bytes | None:
        self._open(parcel)
        variables = self._scopes.namespace
        if name not in variables:
            return None
        return self._send(variables[name], f"on rank {self.rank}, the variable {name}")

    def assign(self, name: str, parcel: Parcel, is_for_this_rank: bool) -> None:
        (value,) = self._open(parcel)
        if is_for_this_rank:
            self._scopes.assign(name, value)

    def delete(self, name: str) -> None:
        self._scopes.delete(name)

    def names(self) -> set[str]:
        return self._scopes.own()

    def can_import(self, module: str) -> bool:
        return importable(module)


@contextlib.contextmanager
def _borrowed_process(placement: Placement) -> Iterator[None]:
    """Set the process up for the rank. An engine or a torchrun script goes on afterwards as it was."""
    options, threads = placement.options, torch.get_num_threads()
    with meeting.environment(placement.variables):
        if options.device == "cuda":
            if not torch.cuda.is_available():
                raise BackendUnavailableError(
                    f"device='cuda' needs a GPU, and rank {placement.rank} sees none"
                )
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.set_num_threads(options.threads or threads)
        before = [(slot, slot.read()) for slot in generators.SLOTS]
        try:
            yield
        finally:
            for slot, value in before:
                slot.write(value)
            torch.set_num_threads(threads)
