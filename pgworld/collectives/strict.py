"""The checks of `strict=True`: what would not carry over to NCCL, and data that has diverged."""

import collections
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pgworld.collectives import reports
from pgworld.collectives.call import Call
from pgworld.collectives.groups import Endpoint, Group, Round, members
from pgworld.collectives.replicas import largest_difference
from pgworld.collectives.work import unseen
from pgworld.errors import CollectiveError, DivergenceError, PortabilityError
from pgworld.isolation.rank import current_state
from pgworld.patching import Patches
from pgworld.source import Site, find_site

if TYPE_CHECKING:
    from pgworld.collectives.exchange import Exchange


class Strict:
    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange
        self.reset()

    def reset(self) -> None:
        # Each rank's collectives in the order that it started them, as NCCL would have to run them.
        self._queues: dict[Endpoint, collections.deque[tuple[Call, Round]]] = collections.defaultdict(
            collections.deque
        )
        self._declared: dict[Any, tuple[int, torch.Tensor, int]] = {}
        self._declarations: collections.Counter[Any] = collections.Counter()

    def on_message(self, call: Call) -> None:
        if call.peer is None:
            headline, advice = "NCCL has no receive from any source", "Name the sender with `src`."
            self._exchange.fail(
                reports.build(PortabilityError, headline, reports.call_rows([call]), [advice])
            )

    def on_collective(self, call: Call) -> None:
        call.label = _fsdp_module()
        if call.strand.main and call.op != "new_group" and call.round:
            self._queues[call.member.endpoint].append((call, call.round))

    def on_match(self, round: Round) -> CollectiveError | None:
        calls = round.calls
        if len({call.tag for call in calls}) > 1:
            headline = "these messages rely on their tags to be told apart, and NCCL ignores tags"
            advice = "Post the receives in the order of the sends."
            return reports.build(PortabilityError, headline, reports.call_rows(calls), [advice])
        if len({call.label for call in calls} - {None}) > 1:
            headline = f"ranks communicate for different FSDP modules in {reports.position(calls[0])}"
            advice = (
                "That mixes the modules' shards. Every rank must run the same FSDP modules in the same order."
            )
            facts = {"name": calls[0].label, "max_difference": None}
            return reports.build(DivergenceError, headline, reports.call_rows(calls), [advice], **facts)
        return None if calls[0].point_to_point else self._check_order(round)

    def _check_order(self, round: Round) -> CollectiveError | None:
        """Retire the rounds that NCCL could have run by now. A cycle among the rest would hang it."""
        candidates = [round]
        while candidates:
            candidate = candidates.pop()
            queues = [self._queues[call.member.endpoint] for call in candidate.arrived() if call.strand.main]
            if not candidate.missing and all(queue and queue[0][1] is candidate for queue in queues):
                for queue in queues:
                    queue.popleft()
                candidates += {id(queue[0][1]): queue[0][1] for queue in queues if queue}.values()
        path: list[tuple[Call, Round]] = []
        queues = [self._queues[call.member.endpoint] for call in round.calls]
        step = next((queue[0] for queue in queues if queue and queue[0][1] is not round), None)
        while step is not None and all(step[1] is not earlier for _, earlier in path):
            path.append(step)
            queues = [self._queues[member.endpoint] for member in step[0].member.group.members]
            step = next((queue[0] for queue in queues if queue and queue[0][1] is not step[1]), None)
        if step is None:
            return None
        rows = reports.call_rows(
            [call for call, _ in path],
            lambda c: f"starts {reports.describe(c)}, {reports.position(c)}, first",
        )
        headline = "ranks start collectives of different groups in different orders, which hangs NCCL"
        return reports.build(PortabilityError, headline, rows, ["Start them in one order on all ranks."])

    def on_replica(self, endpoint: Endpoint, group: Group, tensor: torch.Tensor, site: Site) -> None:
        """Compare with what the first member declared at this line. That needs no collective of its own."""
        self._declarations[endpoint, group, site[:2]] += 1
        key = (group, site[:2], self._declarations[endpoint, group, site[:2]])
        with unseen():
            if key not in self._declared:
                self._declared[key] = endpoint.rank, tensor.detach().clone(), len(group.members)
            first, reference, awaited = self._declared.pop(key)
            difference = largest_difference(reference, tensor.detach())
        if awaited > 1:
            self._declared[key] = first, reference, awaited - 1
        if difference:
            headline = (
                f"DTensor.from_local declares a tensor Replicate, but it differs by up to {difference:.3g}"
            )
            rows = [reports.row(sorted((first, endpoint.rank)), f"from_local({list(tensor.shape)})", site)]
            advice = (
                "Give these ranks the same data (one seed, or a broadcast), or declare it Shard or Partial."
            )
            facts = {"name": "local_tensor", "max_difference": difference}
            self._exchange.fail(reports.build(DivergenceError, headline, rows, [advice], **facts))


def _fsdp_module() -> str | None:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if "fsdp" in frame.f_code.co_filename and frame.f_code.co_name in ("unshard", "post_backward"):
            owner = frame.f_locals.get("self")
            if hasattr(owner, "_module_fqn"):
                return f"module {owner._module_fqn or '(root)'}"
            if hasattr(owner, "flat_param"):
                return f"module number {owner._handle_index}"
    return None


def _from_local(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    state = None if torch.compiler.is_compiling() else current_state()
    if state is None or (strict := state.endpoint.exchange.strict) is None:
        return result
    tensor, mesh = result._local_tensor, result.device_mesh
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta and mesh.get_coordinate():
        for dimension, placement in enumerate(result.placements):
            if placement.is_replicate() and (member := members.get(mesh.get_group(dimension))):
                strict.on_replica(state.endpoint, member.group, tensor, find_site(sys._getframe()))
    return result


def install(patches: Patches) -> None:
    """Only worlds that are strict call this, so that others' DTensors cost nothing more."""
    patches.wrap_once_imported("torch.distributed.tensor._api:DTensor.from_local", _from_local)
