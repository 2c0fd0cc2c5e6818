"""A rank's process groups, on torch's own backends.

The only way out of a stuck collective is to cut its group's connections. So that a mesh or a model that
holds the group goes on working, the `ProcessGroup` stays as a handle, and its calls go to a replacement.
"""

import contextlib
import hashlib
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pgworld.collectives import creation
from pgworld.collectives.call import Call
from pgworld.collectives.groups import Member
from pgworld.hosts.worker.ledger import Ledger
from pgworld.hosts.worker.notices import Label, group_of
from pgworld.isolation import torch_world
from pgworld.options import Options
from pgworld.patching import Patches, find
from pgworld.rank_sets import format_ranks
from pgworld.scheduler import Unwind
from pgworld.source import find_site

_C10D = "torch.distributed.distributed_c10d"
_world = find(f"{_C10D}:_world")
_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "pg_coalesce_state")
_UNUSED_TAG = 0x7F6E5D4C


@dataclass(eq=False)
class Connection:
    label: Label
    member: Member
    backend: str
    settings: dict[str, Any] = field(default_factory=dict)
    handle: Any = None
    """The `ProcessGroup` that the program holds."""
    live: Any = None
    """The one that moves its data, or None if it is cut."""
    replacement: Any = None
    """`live`, boxed, unless that is `handle`."""

    def drop(self) -> None:
        # The box must not be the last owner: it would hold the GIL while it joins threads that need it.
        self.replacement = None
        self.live = None


class Connections:
    def __init__(self, options: Options, rank: int, backend: str, store: Any, ledger: Ledger) -> None:
        self._options, self._rank, self._store, self._ledger = options, rank, store, ledger
        self._device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else None
        self._helper = find(f"{_C10D}:_new_process_group_helper")
        self.by_handle: dict[Any, Connection] = {}
        self._default = self._new(
            Label("default", "default", "the default group", range(options.world_size)), backend
        )
        self._lives, self._initialised_itself = 0, False
        # A script under torchrun may have made groups already. Those are never cut, only stood in for.
        self._inherited = {group: (name, *_world.pg_map[group]) for group, name in _world.pg_names.items()}
        for group, (name, its_backend, _) in self._inherited.items():
            ranks = dist.get_process_group_ranks(group)
            is_default = group is _world.default_pg
            connection = (
                self._default if is_default else self._new(_label(f"own{name}.{ranks[0]}", name, ranks), "")
            )
            connection.backend, connection.handle, self.by_handle[group] = its_backend, group, connection

    def _new(self, label: Label, backend: str, **settings: Any) -> Connection:
        shared = group_of(label).member(self._rank)  # Its counters are not this connection's to change.
        return Connection(label, Member(shared.group, shared.endpoint, shared.rank, 0), backend, settings)

    def _connect(self, connection: Connection) -> None:
        """Waits for the other members."""
        label, name = connection.label, f"{self._ledger.epoch}/{connection.label.key}"
        backend = dist.Backend(connection.backend)
        settings = {"timeout": dist.default_pg_timeout} | connection.settings
        device = self._device if backend == "nccl" else None
        place: tuple[Any, ...] = (len(label.ranks), connection.member.rank, [])
        group, _ = self._helper(*place, backend, self._store, name, device_id=device, **settings)
        _withdraw(group)
        connection.live = group
        if connection.handle is None:
            connection.handle, self.by_handle[group] = group, connection
        else:
            connection.replacement = group.boxed()

    def _enter(
        self, connection: Connection, name: str, backend: str, store: Any, tag: str | None = None
    ) -> None:
        group = connection.handle
        torch_world.enter_group(_world, group, name, dict(connection.member.group.rank_of), tag)
        _world.pg_map[group] = (backend, store)
        _world.pg_backend_config[group] = str(dist.BackendConfig(dist.Backend(connection.backend)))
        find(f"{_C10D}:_register_process_group")(name, group)

    def provide_default_group(self, backend: str | None = None) -> None:
        """Destroying the default group leaves its connections be, so bringing it back needs no peer."""
        self._initialised_itself, default = backend is not None, self._default
        if _world.default_pg is None:
            self._lives += 1
            store = dist.PrefixStore(f"life{self._lives}", self._store)
            self._enter(default, "0", default.backend, store)
            default.handle._set_group_desc("default_pg")
            find(f"{_C10D}:_update_default_pg")(default.handle)
            default.member.counted_from, _world.group_count = default.member.collectives, 1
        if backend is not None:
            _world.pg_map[default.handle] = (backend, _world.pg_map[default.handle][1])

    # After a failed run.

    def cut(self) -> None:
        """Release every call that is stuck. Any thread may do this."""
        for connection in list(self.by_handle.values()):
            if connection.live is not None:
                _cut(connection.live)

    def inventory(self) -> tuple[dict[str, int], int, int]:
        """Each group's number of collectives, the number of groups, and that of the default group's lives."""
        everything = {self._default, *self.by_handle.values()}
        counts = {c.label.key: c.member.collectives - c.member.counted_from for c in everything}
        return counts, _world.group_count, self._lives

    def reconnect(self, inventories: dict[int, tuple[dict[str, int], int, int]]) -> None:
        """Every rank calls this. Groups that have lost a member stay cut."""
        self.cut()
        for connection in sorted({self._default, *self.by_handle.values()}, key=lambda c: c.label.key):
            counts = [inventories[rank][0].get(connection.label.key, -1) for rank in connection.label.ranks]
            connection.drop()
            connection.member.collectives, connection.member.counted_from = max(counts), 0
            if min(counts) >= 0:
                self._connect(connection)
        self._lives = max(lives for _, _, lives in inventories.values())
        if _world.default_pg is None:
            self.provide_default_group()
        else:
            self._lives += 1
            store = dist.PrefixStore(f"life{self._lives}", self._store)
            _world.pg_map[_world.default_pg] = (_world.pg_map[_world.default_pg][0], store)
        self._default.member.counted_from = 0
        _world.group_count = max(1, *(count for _, count, _ in inventories.values()))
        _world.pg_coalesce_state.clear()

    def close(self) -> None:
        """Leave torch with the groups that it had before."""
        self.cut()
        for group, connection in self.by_handle.items():
            _withdraw(group)
            connection.drop()
            if group in self._inherited:
                self._enter(connection, *self._inherited[group])
        inherited = self._default.handle in self._inherited
        find(f"{_C10D}:_update_default_pg")(self._default.handle if inherited else None)
        _world.group_count = max(_world.group_count, 1) if inherited else 0
        self.by_handle.clear()

    # What the program calls.

    def _init_process_group(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = creation.named_arguments(original, args, kwargs)
        creation.check_identity(given, self._rank, self._options.world_size)
        if _world.default_pg is not None and self._initialised_itself:
            raise ValueError("trying to initialize the default process group twice!")
        self.provide_default_group(dist.Backend(given.get("backend") or self._default.backend))

    def _new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            self._ledger.connecting.add(threading.get_ident())
            made = self._make_group(original, *args, **kwargs)
        finally:
            self._ledger.connecting.discard(threading.get_ident())
        if self._ledger.stopping:
            raise Unwind
        return made

    def _make_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = creation.named_arguments(original, args, kwargs)
        ranks, name, tag = (
            tuple(map(int, given["global_ranks_in_group"])),
            given["group_name"],
            given.get("pg_tag"),
        )
        if tag and (existing := find(f"{_C10D}:_find_pg_by_ranks_and_tag")(tag, list(ranks))):
            return existing, _world.pg_map[existing][1]
        call = Call("new_group", self._default.member, "", [], [])
        call.members, call.site = ranks, find_site(sys._getframe())
        # With use_local_synchronization the name is a hash, and only members make the call.
        local = len(name) == creation.HASH_LENGTH
        series = hashlib.blake2b(repr(ranks).encode(), digest_size=4).hexdigest() if local else "all"
        key = self._ledger.meet(call, self._default.label, series)
        if self._rank not in ranks:
            return dist.GroupMember.NON_GROUP_MEMBER, None
        description, asked = given.get("group_desc") or "undefined", given["backend"]
        # Beside NCCL, a program asks for Gloo in order to move tensors that are on the CPU.
        backend = asked if self._device and "gloo" in asked else self._default.backend
        wanted = ("timeout", "backend_options") if asked == backend else ("timeout",)
        undescribed = series if local else name
        label = _label(key, undescribed if description == "undefined" else description, ranks)
        connection = self._new(label, backend, **{k: given[k] for k in wanted if given.get(k) is not None})
        self._connect(connection)
        connection.handle._set_group_desc(description)
        store = dist.PrefixStore(f"group/{key}", self._store)
        self._enter(connection, name, asked, store, tag)
        return connection.handle, store

    def _split_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = creation.named_arguments(original, args, kwargs)
        parent, splits = given.get("parent_pg") or dist.group.WORLD, given.get("split_ranks")
        if not splits or not all(splits):
            raise ValueError("split_ranks cannot be None or empty, nor hold an empty group")
        for split in splits:
            if parent.rank() in split:
                ranks = [dist.get_global_rank(parent, rank) for rank in split]
                settings = {name: given.get(name) for name in ("timeout", "pg_options", "group_desc")}
                return dist.new_group(ranks, use_local_synchronization=True, **settings)
        return dist.GroupMember.NON_GROUP_MEMBER if torch.__version__ >= "2.16" else None

    def _destroy(self, original: Callable[[Any], None], group: Any) -> None:
        if group is not self._default.handle:
            connection = self.by_handle.pop(group, None)
            original(connection.live if connection and connection.live else group)
            if connection:
                connection.drop()

    def _on_live_group(self, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        connection = self.by_handle.get(group)
        return original(connection.live if connection and connection.live else group, *args, **kwargs)

    def _sequence_number(self, original: Callable[[Any], int], group: Any) -> int:
        connection = self.by_handle.get(group)
        return (
            connection.member.collectives - connection.member.counted_from if connection else original(group)
        )

    def install(self, patches: Patches) -> None:
        group = "torch.distributed:ProcessGroup"
        patches.wrap_decorated(f"{_C10D}:init_process_group", self._init_process_group)
        patches.wrap_decorated(f"{_C10D}:split_group", self._split_group)
        patches.wrap(f"{_C10D}:_new_process_group_helper", self._new_group)
        patches.wrap(f"{group}.shutdown", self._destroy)
        patches.wrap(f"{group}._start_coalescing", self._on_live_group)
        patches.wrap(f"{group}._end_coalescing", self._on_live_group)
        patches.wrap(f"{group}._get_sequence_number_for_group", self._sequence_number)
        if self._device is None:
            # The program may have named NCCL, of which these would ask what a build without it cannot say.
            patches.wrap(f"{_C10D}:_get_default_timeout", lambda original, _: original(dist.Backend.GLOO))
            patches.wrap("torch.distributed.c10d_logger:_get_msg_dict", lambda *_, **__: {})


def _label(key: str, name: str, ranks: Sequence[int]) -> Label:
    return Label(key, name, f"group {name} ({format_ranks(ranks)})", tuple(ranks))


def _withdraw(group: Any) -> None:
    """Take a group out of torch's tables, without shutting it down."""
    if group in _world.pg_names:
        find(f"{_C10D}:_unregister_process_group")(_world.pg_names[group])
    for table in _TABLES:
        getattr(_world, table).pop(group, None)
    for groups in _world.tags_to_pg.values():
        groups[:] = [other for other in groups if other is not group]


def _cut(group: Any) -> None:
    for device in group._device_types:
        backend = group._get_backend(device)
        if not isinstance(backend, dist.ProcessGroupGloo):
            return group.abort()
        # Gloo's abort() releases nothing, but a receive that times out closes all of the group's connections.
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                    timedelta(milliseconds=1)
                )
    return None
