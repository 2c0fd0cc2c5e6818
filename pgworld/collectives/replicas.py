"""`assert_replicated`: checks that ranks hold the same data."""

import hashlib
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from pgworld.collectives import reports
from pgworld.errors import DivergenceError, UsageError
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.source import find_site


def largest_difference(a: torch.Tensor, b: torch.Tensor) -> float:
    """NaNs count as equal to each other, and as infinitely far from any number."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return math.inf
    if not a.numel():
        return 0.0
    wide = torch.complex128 if a.is_complex() else torch.float64
    x, y = a.to("cpu", wide), b.to("cpu", wide)
    same = (x == y) | (x.isnan() & y.isnan())
    difference = (x - y).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max().item()
    # Large integers can differ by less than float64 can tell.
    return (
        difference
        if difference or a.is_floating_point() or a.is_complex()
        else float(not torch.equal(a.cpu(), b.cpu()))
    )


def _named_tensors(thing: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(thing, torch.Tensor):
        yield name or "the tensor", thing
    elif isinstance(thing, torch.nn.Module):
        yield from thing.named_parameters(name)
        yield from thing.named_buffers(name)
    elif isinstance(thing, Mapping | list | tuple):
        for key, item in thing.items() if isinstance(thing, Mapping) else enumerate(thing):
            yield from _named_tensors(item, f"{name}.{key}" if name else str(key))
    elif not name:
        raise UsageError(
            f"assert_replicated takes a tensor, module, DTensor or state dict, not {type(thing).__name__}"
        )


def _local_part(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """The rank's data, and a key that ranks share if their data should be the same."""
    mesh = getattr(tensor, "device_mesh", None)
    if mesh is None:
        return tensor.detach().to_dense(), None
    coordinate = mesh.get_coordinate() or ()
    position = tuple(
        at for at, placement in zip(coordinate, tensor.placements) if not placement.is_replicate()
    )
    return tensor.to_local().detach(), (tuple(mesh.mesh.flatten().tolist()), position, bool(coordinate))


def _digest(tensor: torch.Tensor) -> tuple[Any, ...]:
    data = tensor.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
    return tuple(tensor.shape), str(tensor.dtype), hashlib.blake2b(data, digest_size=16).digest()


def _gather(value: Any, group: Any) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def assert_replicated(thing: Any, group: Any = None, *, atol: float = 0.0) -> None:
    """Inside a rank: raise `DivergenceError` on every rank unless all hold the same `thing`.

    `thing` is a tensor, a module (its parameters and buffers), or a dict or list of those. A DTensor must
    agree along the mesh dimensions on which it is `Replicate`. This is a collective over `group`.
    """
    if not dist.is_initialized():
        raise UsageError("assert_replicated compares ranks, so call it inside one")
    parts = {name: _local_part(tensor) for name, tensor in _named_tensors(thing, "")}
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    digests = _gather({name: (key, _digest(data)) for name, (data, key) in parts.items()}, group)
    site = find_site(sys._getframe())
    for name in dict.fromkeys(name for digest in digests for name in digest):
        if lacking := [rank for rank, digest in zip(ranks, digests) if name not in digest]:
            rows = [reports.row(lacking, f"{name} is missing", site)]
            raise reports.build(
                DivergenceError, f"only some ranks have {name}", rows, [], name=name, max_difference=None
            )
        replicas = group_ranks(enumerate(digest[name] for digest in digests), lambda entry: entry[0])
        split = [places for places, _ in replicas if len({digests[place][name] for place in places}) > 1]
        data = _gather(parts[name][0].cpu(), group) if split else []
        for places in split:
            differences = {place: largest_difference(data[places[0]], data[place]) for place in places}
            if (largest := max(differences.values())) > atol:
                variants = group_ranks((place, digests[place][name]) for place in places)
                rows = [
                    reports.row(
                        [ranks[place] for place in alike],
                        _wording(data[alike[0]], differences[alike[0]], ranks[places[0]]),
                        site,
                    )
                    for alike, _ in variants
                ]
                odd = format_ranks(ranks[place] for place in places if differences[place] > atol)
                headline = f"{name} differs between rank {ranks[places[0]]} and {odd}, by up to {largest:.3g}"
                advice = "Start from one seed or a broadcast, and update it only from shared data."
                raise reports.build(
                    DivergenceError, headline, rows, [advice], name=name, max_difference=largest
                )


def _wording(tensor: torch.Tensor, difference: float, reference: int) -> str:
    kind = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return f"{kind}, up to {difference:.3g} from rank {reference}'s" if difference else kind
