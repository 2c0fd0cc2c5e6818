"""The wording of faults: what happened, to whom, where, and what to do."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from pgworld.collectives.call import Call, each_tensor
from pgworld.collectives.groups import awaited_ranks
from pgworld.errors import CallReport, CollectiveError, MismatchError, RaceError
from pgworld.rank_sets import format_ranks, group_ranks
from pgworld.source import Site

E = TypeVar("E", bound=CollectiveError)
Row = tuple[CallReport, str]
"""With the short form of its place."""
_MOST_ROWS = 6
_MOST_SOURCE = 90
_WIDEST_ROW = 110

SAME_ORDER = "Every rank of a group must issue the same collectives in the same order."
BRANCH = "Look for a branch, loop or early return that depends on the rank, or for uneven batches."
_OUT_OF_STEP = ("operation", "element count", "dtype", "reduce op")
"""What differs when ranks are at different calls."""
_RULES = {
    "operation": SAME_ORDER,
    "root": "Every rank must name the same root: `src` or `dst` is one rank for the whole group.",
    "reduce op": "Every rank must pass the same `op`.",
    "device type": "Every rank's tensors must be on the same type of device, and all dense or all sparse.",
    "dtype": "Sender and receiver must use the same dtype. Nothing is converted on the way.",
    "element count": "Sizes must agree. If they vary, exchange them first, or pad to the largest.",
    "split sizes": "What rank i sends to rank j must be what j expects from i. Exchange the counts first.",
    "members": "Every rank must call new_group for every group, in the same order, even if it is not in it. "
    "Or pass use_local_synchronization=True.",
    "memory": "These ranks passed the same memory, which processes could not do. Create it inside the rank.",
}
REMEDIES = (
    ("full_tensor", "", "full_tensor() is a collective. Call it on every rank, then use the result on one."),
    (
        "_pre_forward",
        "parallel",
        "DDP's forward communicates. Validate on every rank, or on one through `model.module`.",
    ),
    ("state_dict", "", "A sharded model's state_dict() gathers. Call it on every rank, then save on one."),
    (
        "unshard",
        "fsdp",
        "FSDP's forward gathers parameters. Run the same modules on every rank, to validate too.",
    ),
    (
        "_engine_run_backward",
        "",
        "Backward communicates, so uneven batches leave a rank without partners. Give every rank as many "
        "(DistributedSampler does), or train inside `torch.distributed.algorithms.Join([model])`.",
    ),
)


def amount(dtype: Any, count: float) -> str:
    return f"{count:g} x {_dtype(dtype)}" if count % 1 else f"{int(count)} x {_dtype(dtype)}"


def _dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _tensors(specs: Sequence[Any]) -> str:
    words = [f"{_dtype(dtype)}{list(shape)}" for dtype, shape, _ in each_tensor(specs)]
    if len(words) <= 1:
        return "".join(words)
    if len(set(words)) == 1:
        return f"{len(words)} x {words[0]}"
    return f"[{', '.join(words[:4])}{', ...' * (len(words) > 4)}]"


def describe(call: Call) -> str:
    """Such as `all_reduce(float32[4], SUM)`."""
    if call.members is not None:
        return f"new_group({format_ranks(call.members)})"
    _, root, reduce_op, device, inputs, outputs = call.signature
    ranks = call.member.group.ranks
    data = (
        _tensors(inputs) if outputs is inputs else " -> ".join(filter(None, map(_tensors, (inputs, outputs))))
    )
    words = [data, reduce_op, None if device in ("cpu", "") else device, call.label]
    if root is not None:
        words.append(f"{'src' if call.op in ('broadcast', 'scatter') else 'dst'}={ranks[root]}")
    if call.point_to_point:
        peer = "any" if call.peer is None else ranks[call.peer]
        words += [f"{'dst' if call.op == 'send' else 'src'}={peer}", f"tag={call.tag}" if call.tag else None]
    return f"{call.op}({', '.join(filter(None, words))})"


def position(call: Call) -> str:
    """Such as `collective 7 of the default group`."""
    title = call.member.group.title
    if call.members is not None:
        return f"the creation of {title}"
    return f"a message in {title}" if call.point_to_point else f"collective {call.sequence_number} of {title}"


def row(ranks: Iterable[int], description: str, site: Site | None, **facts: Any) -> Row:
    if site is None or site.code is None:
        return CallReport(tuple(ranks), description, **facts), ""
    return CallReport(
        tuple(ranks), description, file=site.file, line=site.line, source=site.text, **facts
    ), site.place


def call_rows(calls: Sequence[Call], wording: Callable[[Call], str] = describe) -> list[Row]:
    """One row for each set of ranks that did the same. If that is too many, one for each line of source."""

    def merged(key: Callable[[Call], Hashable]) -> list[list[Call]]:
        numbered = group_ranks(enumerate(calls), lambda call: (call.site[:2], call.op, key(call)))
        return [[calls[index] for index in indices] for indices, _ in numbered]

    sets = merged(wording)
    if coarse := len(sets) > _MOST_ROWS:
        sets = merged(lambda call: None)
    rows = []
    for alike in sets:
        first = alike[0]
        varied = coarse and any(wording(call) != wording(first) for call in alike)
        rounds = {id(call.round or call): call for call in alike if not call.done}.values()
        facts = {
            "op": first.op,
            "group": first.member.group.name,
            "sequence_number": first.sequence_number or None,
        }
        awaited = tuple(sorted({rank for call in rounds for rank in awaited_ranks(call)}))
        text = f"{wording(first)} on rank {first.rank}, and the like" if varied else wording(first)
        rows.append(row(sorted({call.rank for call in alike}), text, first.site, waits_for=awaited, **facts))
    return rows


def table(rows: Sequence[Row]) -> list[str]:
    shown = [
        (format_ranks(r.ranks), r.description, place, _shorten(r.source)) for r, place in rows[:_MOST_ROWS]
    ]
    widths = [max((len(cells[i]) for cells in shown if any(cells[i + 1 :])), default=0) for i in range(4)]
    lines = ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in shown]
    if any(len(line) > _WIDEST_ROW for line in lines):
        pairs = (
            (f"  {ranks:{widths[0]}}  {call}", f"{'':{widths[0] + 6}}{place}  {source}")
            for ranks, call, place, source in shown
        )
        lines = [line.rstrip() for pair in pairs for line in pair if line.strip()]
    if rest := [rank for report, _ in rows[_MOST_ROWS:] for rank in report.ranks]:
        lines.append(f"  ... and {len(rows) - _MOST_ROWS} more, on {format_ranks(rest)}")
    return lines


def _shorten(source: str) -> str:
    return source if len(source) <= _MOST_SOURCE else source[: _MOST_SOURCE - 3] + "..."


def build(kind: type[E], headline: str, rows: Sequence[Row], advice: Iterable[str | None], **facts: Any) -> E:
    message = "\n".join([headline, *table(rows), *dict.fromkeys(filter(None, advice))])
    return kind(message, [report for report, _ in rows], **facts)


def remedies(calls: Sequence[Call]) -> list[str]:
    """Advice for calls that the user may not know to be collectives."""
    sites = {call.site for call in calls}
    found = (next((text for name, path, text in REMEDIES if site.passes(name, path)), None) for site in sites)
    return sorted(set(filter(None, found)))


def mismatch(calls: Sequence[Call], field: str, detail: str | None = None) -> MismatchError:
    first = calls[0]
    if field == "memory":
        headline = f"two ranks pass the same memory to {position(first)}"
    elif first.point_to_point:
        headline = f"a send and its receive disagree on the {field}, in {first.member.group.title}"
    elif field == "members":
        headline = "ranks disagree on the members of a new group"
    else:
        headline = f"ranks disagree on {position(first)}" + ("" if field == "operation" else f": the {field}")
    advice = [detail, _RULES.get(field)]
    if len({call.site[:2] for call in calls}) > 1 and field in _OUT_OF_STEP and not first.point_to_point:
        advice += remedies(calls) or [BRANCH]
    return build(MismatchError, headline, call_rows(calls), advice, field=field)


def changed_in_flight(call: Call) -> RaceError:
    headline = f"a buffer changed while {position(call)} was in flight"
    advice = "Call wait() on the handle before you write to the tensor, or send a clone."
    return build(RaceError, headline, call_rows([call]), [advice])


def never_completed(calls: Sequence[Call]) -> RaceError:
    headline = "an asynchronous operation's handle was dropped, and nothing later completed it"
    advice = "Keep the handle and call wait() on it before you use the tensor, or make the call blocking."
    return build(RaceError, headline, call_rows(calls), [advice])
