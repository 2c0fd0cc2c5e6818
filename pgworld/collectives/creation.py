"""Inside a rank, `init_process_group`, `new_group` and `split_group` make groups on the world's backend."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pgworld.collectives.call import Call
from pgworld.collectives.groups import Endpoint, Group, Member, members
from pgworld.collectives.store import Store
from pgworld.errors import UsageError
from pgworld.isolation import torch_world
from pgworld.isolation.compiling import never_compile
from pgworld.isolation.rank import current_state
from pgworld.patching import Patches, find
from pgworld.rank_sets import format_ranks
from pgworld.scheduler import Wait, current
from pgworld.source import find_site

_C10D = "torch.distributed.distributed_c10d"
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM
_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
HASH_LENGTH = 40


@functools.cache
def shell_maker() -> Callable[[int, int], Any]:
    """A `ProcessGroup` needs a backend object, though no call ever reaches it while its world is open."""
    native = getattr(torch._C._distributed_c10d, "FakeProcessGroup", None)
    fake = native or find("torch.distributed._backends.fake:FakeProcessGroup")
    options = fake.Options()
    options.error_on_collective = True
    return lambda rank, size: fake._create_internal(rank, size, options)


def _register(
    member: Member, name: str, backend: str, store: Any, description: str, tag: str | None = None
) -> Any:
    """Make the rank's `ProcessGroup` for a group, and enter it in the rank's `_World`."""
    endpoint, size = member.endpoint, len(member.group.ranks)
    store = dist.PrefixStore(f"{name}/", store)
    group, shell = dist.ProcessGroup(store, member.rank, size), shell_maker()(member.rank, size)
    group._set_default_backend(_CUSTOM)
    for device in _devices(endpoint):
        group._register_backend(device, _CUSTOM, shell)
    group._set_group_desc(description)
    members[group] = member
    endpoint.process_groups.append((group, shell))
    member.destroyed = False

    _label(endpoint, group, backend, store)
    torch_world.enter_group(endpoint.owner.torch_world, group, name, member.group.rank_of, tag)
    endpoint.owner.on_each_thread(torch_world.fill_registry)
    return group


def _devices(endpoint: Endpoint) -> tuple[torch.device, ...]:
    uses_gpus = endpoint.exchange.options.device == "cuda" or torch.cuda.is_initialized()
    return (_CPU, _CUDA) if uses_gpus else (_CPU,)


def _label(endpoint: Endpoint, group: Any, backend: str, store: Any) -> None:
    world = endpoint.owner.torch_world
    world.pg_map[group] = (backend, store)
    world.pg_backend_config[group] = _configuration(backend, _devices(endpoint))


@functools.cache
def _configuration(backend: str, devices: tuple[torch.device, ...]) -> str:
    return backend if ":" in backend else ",".join(f"{device}:{backend}" for device in devices)


def provide_default_group(endpoint: Endpoint) -> None:
    """At the start of a run: the default group is ready, even if the last run destroyed it."""
    endpoint.initialised_itself = False
    world, exchange = endpoint.owner.torch_world, endpoint.exchange
    if world.default_pg is None:
        _make_default_group(endpoint, exchange.options.backend_name)


def _make_default_group(endpoint: Endpoint, backend: str) -> None:
    world, exchange = endpoint.owner.torch_world, endpoint.exchange
    exchange.store = exchange.store or Store()
    member = exchange.default.member(endpoint.rank)
    member.counted_from = member.collectives
    # A later life of the default group must not find the keys of an earlier one.
    life = endpoint.groups_made["default"] = endpoint.groups_made.get("default", 0) + 1
    world.default_pg = _register(
        member, "0", backend, dist.PrefixStore(str(life), exchange.store), "default_pg"
    )
    world.group_count = 1


def _meet(member: Member, ranks: Sequence[int]) -> None:
    """Creating a group waits for its members, as connecting them does."""
    call = Call("new_group", member, "", [], [])
    call.members = tuple(ranks)
    member.endpoint.exchange.perform(call)


def named_arguments(
    original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return _signature(original).bind(*args, **kwargs).arguments


_signature = functools.lru_cache(maxsize=8)(inspect.signature)


def check_identity(given: dict[str, Any], rank: int, size: int) -> None:
    """`given` holds the arguments of `init_process_group`."""
    if given.get("world_size") not in (None, -1, size):
        raise UsageError(
            f"init_process_group was given world_size={given['world_size']!r}, but this world has "
            f"{size} ranks. Leave it out, or start a world of that size."
        )
    if given.get("rank") not in (None, -1, rank):
        raise UsageError(
            f"init_process_group was given rank={given['rank']!r}, which is not the caller's rank. "
            "Leave it out, or pass int(os.environ['RANK'])."
        )


def _init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    state = current_state()
    if state is None:
        return original(*args, **kwargs)
    endpoint, world, given = state.endpoint, state.torch_world, named_arguments(original, args, kwargs)
    options = endpoint.exchange.options
    check_identity(given, state.rank, options.world_size)
    if world.default_pg is not None and endpoint.initialised_itself:
        raise ValueError("trying to initialize the default process group twice!")
    backend = dist.Backend(given.get("backend") or options.backend_name)
    if world.default_pg is None:
        _make_default_group(endpoint, backend)
    else:
        _label(endpoint, world.default_pg, backend, world.pg_map[world.default_pg][1])
    endpoint.initialised_itself = True
    # A real rendezvous waits for all. Here a rank need not call, so wait only for those that can run.
    strand = current()
    assert strand is not None
    strand.scheduler.wait_until(strand, bool, Wait.COURTESY, "is in init_process_group")
    return None


def _join(endpoint: Endpoint, series: Any, ranks: Sequence[int], description: str | None) -> Member | None:
    """Find the group that this is the rank's next call for, among the calls of `series`."""
    exchange, ranks = endpoint.exchange, tuple(map(int, ranks))
    count = endpoint.groups_made[series] = endpoint.groups_made.get(series, 0) + 1
    claim = Call("new_group", exchange.default.member(endpoint.rank), "", [], [])
    claim.members, claim.site = ranks, find_site(sys._getframe())
    claims = exchange.claims.setdefault((series, count), [])
    claims.append(claim)
    # Each rank making a group of only itself works on real backends, though torch's documentation forbids it.
    alone = all(other.members == (other.rank,) for other in (claims[0], claim)) and not exchange.strict
    if claims[0].members != ranks and not alone:
        exchange.disputes = claims
        strand = current()
        assert strand is not None
        # The report comes when no rank can run, so that it shows what each of them asked for.
        exchange.scheduler.wait_until(strand, bool, Wait.PEERS, claim)
    if len(claims) == len(exchange.endpoints if series == "all" else ranks):
        del exchange.claims[series, count]
    group = exchange.groups.get((series, count, ranks))
    if group is None:
        name = description if description and description != "undefined" else str(len(exchange.groups))
        group = Group(name, f"group {name} ({format_ranks(ranks)})", ranks, exchange.endpoints)
        exchange.groups[series, count, ranks] = group
    if endpoint.rank not in group.rank_of:
        return None
    _meet(group.member(endpoint.rank), ranks)
    return group.member(endpoint.rank)


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state = current_state()
    if state is None:
        return original(*args, **kwargs)
    given = named_arguments(original, args, kwargs)
    ranks, name, tag = given["global_ranks_in_group"], given["group_name"], given.get("pg_tag")
    if tag and (existing := find(f"{_C10D}:_find_pg_by_ranks_and_tag")(tag, ranks)):
        return existing, state.torch_world.pg_map[existing][1]
    # With use_local_synchronization the name is a hash, and only members make the call.
    member = _join(
        state.endpoint, tuple(ranks) if len(name) == HASH_LENGTH else "all", ranks, given.get("group_desc")
    )
    if member is None:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    group = _register(
        member, name, given["backend"], given["store"], given.get("group_desc") or "undefined", tag
    )
    return group, state.torch_world.pg_map[group][1]


def _split_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state = current_state()
    if state is None:
        return original(*args, **kwargs)
    given, world = named_arguments(original, args, kwargs), state.torch_world
    parent, splits = given.get("parent_pg") or dist.group.WORLD, given.get("split_ranks")
    if not splits or not all(splits):
        raise ValueError("split_ranks cannot be None or empty, nor hold an empty group")
    parents_member = members.get(parent)
    if parents_member is None:
        raise ValueError(f"rank {state.rank} is not in the parent group")
    chosen, parents_ranks = [rank for split in splits for rank in split], parents_member.group.ranks
    if len(set(chosen)) != len(chosen) or not set(chosen) <= set(range(len(parents_ranks))):
        raise ValueError(
            f"split_ranks must be distinct ranks of the parent group, from 0 to {len(parents_ranks) - 1}"
        )
    mine = next((split for split in splits if parents_member.rank in split), None)
    if mine is None:
        return dist.GroupMember.NON_GROUP_MEMBER if torch.__version__ >= "2.16" else None
    ranks = [parents_ranks[rank] for rank in (mine if torch.__version__ >= "2.16" else sorted(mine))]
    member = _join(state.endpoint, tuple(ranks), ranks, given.get("group_desc"))
    assert member is not None
    name = f"{parent.group_name}:split:{state.endpoint.groups_made[tuple(ranks)]}:{'_'.join(map(str, ranks))}"
    backend, store = world.pg_map[parent]
    return _register(member, name, backend, store, given.get("group_desc") or "undefined")


def _destroy(original: Callable[..., None], group: Any) -> None:
    member = members.get(group)
    if member is None:
        return original(group)
    members[group], member.destroyed = None, True
    if all(other.destroyed for other in member.group.members) and member.group.name != "default":
        member.endpoint.exchange.flush()
        member.group.disconnect()
    return None


def _update_default_group(original: Callable[[Any], None], group: Any) -> None:
    """torch's version also sets the rank that the whole process logs under."""
    state = current_state()
    if state is None:
        return original(group)
    state.torch_world.default_pg = group
    return None


never_compile(_init_process_group, _new_group, _split_group, _destroy)


def install(patches: Patches) -> None:
    patches.wrap_decorated(f"{_C10D}:init_process_group", _init_process_group)
    patches.wrap_decorated(f"{_C10D}:split_group", _split_group)
    patches.wrap(f"{_C10D}:_new_process_group_helper", _new_group)
    patches.wrap(f"{_C10D}:_update_default_pg", _update_default_group)
    patches.wrap("torch.distributed:ProcessGroup.shutdown", _destroy)
