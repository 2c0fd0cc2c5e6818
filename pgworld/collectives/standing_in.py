"""Hands a round to a backend that moves no data. The round holds only the calls of ranks that run."""

from pgworld.collectives.backend import Part, StandIn
from pgworld.collectives.call import Call

OBJECT_COLLECTIVES = {
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list"),
}
# Pipeline stages vote on whether they all know their shapes.
_BALLOTS = {"_warmup_forward_vote", "_warmup_backward_result"}
# These broadcast from C++, into tensors that hold the rank's own version of the same thing.
_REPLICATORS = ("torch/nn/parallel/distributed.py", "torch/distributed/utils.py")


def _content(call: Call) -> str:
    functions = {code.co_name for code in call.site.through}
    if functions & OBJECT_COLLECTIVES:
        return "objects"
    if functions & _BALLOTS:
        return "votes"
    files = [code.co_filename for code in call.site.through]
    from_python = any(file.endswith("distributed_c10d.py") for file in files)
    return "replicas" if not from_python and any(file.endswith(_REPLICATORS) for file in files) else "data"


def fill(stand_in: StandIn, calls: list[Call]) -> None:
    # A call made under FakeTensorMode holds no tensors.
    calls = [call for call in calls if call.inputs]
    if not calls:
        return
    first = calls[0]
    kind, source = first.signature[:2]
    if first.point_to_point:
        kind, source = "message", first.member.rank if kind == "send" else first.peer
    content = _content(first)
    for index in range(len(first.inputs)):
        parts = [
            Part(call.member.rank, call.inputs[index], call.outputs[index] if call.writes else None)
            for call in calls
        ]
        stand_in.fill(kind, source, parts, content)
