"""The host whose ranks are the engines of an ipyparallel cluster."""

import collections
import contextlib
import dataclasses
import ipaddress
import os
import socket
import sys
import urllib.parse
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

from pgworld.errors import Error, RankExitError, UsageError
from pgworld.hosts import meeting
from pgworld.hosts.supervised import SupervisedHost
from pgworld.hosts.worker.desk import Desk
from pgworld.hosts.worker.watch import STOP_SIGNAL
from pgworld.hosts.worker.worker import Placement
from pgworld.isolation.environment import launcher_variables
from pgworld.options import Options
from pgworld.rank_sets import format_ranks


class ClusterHost(SupervisedHost):
    """Rank `i` is the client's `i`th engine. The caller talks only to the controller."""

    def __init__(self, options: Options, namespace: dict[str, Any] | None) -> None:
        super().__init__(options, namespace)
        self._client, self._token, size = options.host, uuid.uuid4().hex, options.world_size
        self._engines = list(self._client.ids)[:size]
        if len(self._engines) < size:
            raise UsageError(
                f"a world of {size} ranks needs as many engines, and the client has {len(self._engines)}. "
                f"If more are starting, call client.wait_for_engines({size}) first."
            )
        self._tasks: dict[int, Any] = {}
        self._passed_on: dict[tuple[int, str], int] = {}
        self._signals: dict[int, Any] = {}
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _on_engines(self, ranks: Iterable[int], function: Any, *arguments: Any) -> list[Any]:
        tasks = {rank: self._client[self._engines[rank]].apply_async(function, *arguments) for rank in ranks}
        results = []
        for rank, task in tasks.items():
            try:
                results.append(task.get())
            except Exception as error:
                raise Error(
                    f"engine {self._engines[rank]} cannot be rank {rank}: {error}. "
                    "Engines need the same Python, torch and pgworld as the caller."
                ) from error
        return results

    def _start(self) -> None:
        ranks = range(self.options.world_size)
        places: list[_Place] = self._on_engines(ranks, _arrive, self._token, sys.version_info[:2])
        networks = collections.defaultdict(list)
        for rank, place in enumerate(places):
            networks[place.network].append(rank)
        alone = len(networks) == 1
        outside = next((place.address for place in places if not _is_loopback(place.address)), None)
        routes = [("127.0.0.1", meeting.LOOPBACK_INTERFACE)] * len(ranks)
        if not alone:
            routes = self._on_engines(ranks, _route, outside)
        ((port, folder),) = self._on_engines([0], _keep_store, routes[0][0], alone)
        orders, options = {}, dataclasses.replace(self.options, host=self.options.host_name)
        for node, neighbours in enumerate(networks.values()):
            for local_rank, rank in enumerate(neighbours):
                layout = {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": len(neighbours)}
                layout |= {"GROUP_RANK": node, "GROUP_WORLD_SIZE": len(networks)}
                variables = launcher_variables(rank, len(ranks)) | meeting.variables(routes[0][0], port)
                variables |= {name: str(value) for name, value in layout.items()}
                variables |= dict.fromkeys(meeting.INTERFACE_VARIABLES, routes[rank][1]) | places[rank].chosen
                orders[rank] = ("start", Placement(options, rank, (routes[0][0], port), folder, variables))
        self._ask_each(orders)
        self._connect()

    def _ranks_can_import(self, module: str) -> bool:
        return all(self._ask("can_import", module).values())

    def _prepare(self) -> None:
        if stuck := self._stop_stragglers():
            raise Error(
                f"{format_ranks(stuck)} is still in an earlier run; wait for it, or restart the engines"
            )
        self._look()
        if self._gone:
            raise RankExitError.of(min(self._gone), None)

    def _send(self, messages: dict[int, bytes]) -> None:
        for rank, message in messages.items():
            self._tasks[rank] = task = self._client[self._engines[rank]].apply_async(
                _serve, self._token, message
            )
            self._passed_on[rank, "stdout"] = self._passed_on[rank, "stderr"] = 0
            task.add_done_callback(lambda _: self._news.set())

    def _look(self) -> None:
        for rank, task in list(self._tasks.items()):
            if done := task.done():
                task.wait_for_output(0.5 if task.successful() else 0)
            for stream in ("stdout", "stderr"):
                if text := task.metadata[stream][self._passed_on[rank, stream] :]:
                    self._passed_on[rank, stream] += len(text)
                    self._wrote(rank, stream, text)
            if done:
                self._collect(rank, self._tasks.pop(rank))
        for rank, engine in enumerate(self._engines):
            if rank not in self._gone and engine not in self._client.ids:
                self._lost(rank, RankExitError.of(rank, None))

    def _collect(self, rank: int, task: Any) -> None:
        try:
            self._answered(rank, *task.get())
            self._client.purge_local_results(task)  # Or the client would keep every result for good.
        except Exception as error:
            if type(error).__name__ == "EngineError":
                self._lost(rank, RankExitError.of(rank, None))
            else:
                self._answered(rank, Error(f"the engine of rank {rank} failed: {error}"), True)

    def _signal(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if rank not in self._signals or self._signals[rank].done():
                with contextlib.suppress(IndexError):  # The engine has gone.
                    self._signals[rank] = self._client.send_signal(
                        STOP_SIGNAL.name, self._engines[rank], False
                    )

    def close(self) -> None:
        """The engines go on running."""
        super().close()
        with contextlib.suppress(Error, RuntimeError):  # The client may have been closed first.
            living = [rank for rank, engine in enumerate(self._engines) if engine in self._client.ids]
            tasks = {
                rank: self._client[self._engines[rank]].apply_async(_leave, self._token) for rank in living
            }
            self._client.wait(
                [task for rank, task in tasks.items() if rank not in self._busy], _SECONDS_TO_LEAVE
            )


_SECONDS_TO_LEAVE = 5.0


# The rest runs on the engines.


class _Place(NamedTuple):
    network: object
    """The same for engines that have one loopback interface between them."""
    address: str
    chosen: dict[str, str]
    """The interfaces that the user has named."""


_desks: dict[str, Desk] = {}
_held = contextlib.ExitStack()


def _arrive(token: str, python: tuple[int, int]) -> _Place:
    if sys.version_info[:2] != python:
        raise UsageError(f"it runs Python {sys.version.split()[0]}")
    for earlier in list(_desks):
        _leave(earlier)
    _desks[token] = Desk()
    network: object = socket.gethostname()
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        network = boot.read(), os.readlink("/proc/self/ns/net"), os.stat("/dev/shm").st_dev
    chosen = {name: os.environ[name] for name in meeting.INTERFACE_VARIABLES if name in os.environ}
    return _Place(network, _address_towards(_controller()), chosen)


def _controller() -> str:
    engine = sys.modules["ipyparallel.engine.app"].IPEngine.instance()
    return urllib.parse.urlsplit(engine.registration_url).hostname or "127.0.0.1"


def _address_towards(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # This only looks up the route. Nothing is sent.
        return probe.getsockname()[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _route(outside: str | None) -> tuple[str, str]:
    """The address and interface at which the other machines can reach this one."""
    import psutil

    address = _address_towards(_controller())
    if _is_loopback(address):  # The controller is on this machine, or behind an SSH tunnel.
        address = _address_towards(outside) if outside else socket.gethostbyname(socket.gethostname())
    interfaces = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        address = next((at for at, name in interfaces.items() if name == chosen and "." in at), address)
    if _is_loopback(address) or address not in interfaces:
        raise UsageError("it has no address that other machines reach; set GLOO_SOCKET_IFNAME for it")
    return address, interfaces[address]


def _keep_store(address: str, with_folder: bool) -> tuple[int, str | None]:
    store = meeting.open_store(address)
    _held.callback(lambda: store)
    return store.port, _held.enter_context(meeting.folder()) if with_folder else None


def _serve(token: str, message: bytes) -> tuple[bytes, bool]:
    if token not in _desks:
        raise UsageError("a newer world has taken it over")
    return _desks[token].serve_pickled(message), _desks[token].troubled


def _leave(token: str) -> None:
    if desk := _desks.pop(token, None):
        with _held:
            desk.serve("close")
