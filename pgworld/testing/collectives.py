"""`assert_collectives`: checks what a block communicates."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any

from pgworld.errors import UsageError
from pgworld.operations import read_operation

if TYPE_CHECKING:
    from pgworld.trace import Record

__tracebackhide__ = True
_MOST_ROWS = 24


@dataclass
class Collective:
    """An expected call. Only the fields that are given are compared, each with that of a trace's record.

    `op` is a name or a function of `torch.distributed`. `members` is a group, a mesh, or global ranks.
    """

    op: Any
    _: KW_ONLY
    shape: Any = None
    dtype: Any = None
    reduce_op: Any = None
    root: int | None = None
    peer: int | None = None
    tag: int | None = None
    bytes: int | None = None
    members: Any = None

    def __post_init__(self) -> None:
        self.op = read_operation(self.op)
        if self.shape is not None:
            self.shape = (self.shape,) if isinstance(self.shape, int) else tuple(self.shape)
        if self.dtype is not None:
            self.dtype = str(self.dtype).lower().removeprefix("torch.")
        if self.reduce_op is not None:
            self.reduce_op = str(getattr(self.reduce_op, "op", self.reduce_op)).rpartition(".")[2].upper()
        if self.members is not None:
            self.members = _members(self.members)

    def _details(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return {name: value for name, value in values.items() if value is not None}

    def matches(self, record: "Record") -> bool:
        return self.op == record.op and all(getattr(record, name) == v for name, v in self._details().items())

    def __str__(self) -> str:
        return _wording(self.op, self._details())


def _members(group: Any) -> tuple[int, ...]:
    import torch.distributed as dist

    group = group.get_group() if hasattr(group, "get_group") else group
    return tuple(dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else group)


def _wording(op: str, details: Mapping[str, Any]) -> str:
    words = ", ".join(f"{name}={value}" for name, value in details.items())
    return f"{op}({words})" if words else op


def describe(record: "Record") -> str:
    """Such as `all_reduce(float32[4], SUM)  train.py:31`."""
    words = [record.dtype and f"{record.dtype}{list(record.shape or ())}", record.reduce_op]
    if record.root is not None:
        words.append(f"{'src' if record.op in ('broadcast', 'scatter') else 'dst'}={record.root}")
    if record.peer is not None:
        words.append(f"{'dst' if record.op == 'send' else 'src'}={record.peer}")
    words += [f"tag={record.tag}" if record.tag else None]
    words += [None if record.group == "default" else f"group={record.group}"]
    return f"{record.op}({', '.join(filter(None, words))})  {record.source}".rstrip()


def assert_collectives(*calls: Any, **counts: int) -> contextlib.AbstractContextManager[list["Record"]]:
    """Inside a rank: fail unless the `with` block makes exactly these calls on this rank.

    Give names or `Collective`s in order, or counts such as `all_reduce=2` if the order does not matter.
    With neither, the block must not communicate. The `as` target holds the records once the block ends.
    """
    only = calls[0] if len(calls) == 1 else None
    if isinstance(only, Mapping):
        calls, counts = (), {**only, **counts}
    elif isinstance(only, list | tuple):
        calls = tuple(only)
    if calls and counts:
        raise UsageError("give assert_collectives either calls in order or counts, not both")
    for name, count in counts.items():
        if not isinstance(count, int) or count < 0:
            raise UsageError(f"the count for {name} must be a whole number, not {count!r}")
    counted = sorted(op for name, count in counts.items() for op in [read_operation(name)] * count)
    expected = [call if isinstance(call, Collective) else Collective(call) for call in calls or counted]
    return _expecting(expected, ordered=not counts)


@contextlib.contextmanager
def _expecting(expected: list[Collective], ordered: bool) -> Iterator[list["Record"]]:
    from pgworld.collectives.recording import recording

    with recording() as records:
        yield records
    issued = records if ordered else sorted(records, key=lambda record: record.op)
    if len(issued) != len(expected) or not all(map(Collective.matches, expected, issued)):
        raise AssertionError(_explain(expected, issued, ordered))


def _explain(expected: Sequence[Collective], issued: Sequence["Record"], ordered: bool) -> str:
    if not ordered:
        wanted, found = [call.op for call in expected], [record.op for record in issued]
        wrong = [op for op in sorted({*wanted, *found}) if wanted.count(op) != found.count(op)]
        headline = "; ".join(f"expected {wanted.count(op)} {op}, issued {found.count(op)}" for op in wrong)
        return "\n".join([headline, *[f"  {describe(r)}" for r in issued if r.op in wrong][:_MOST_ROWS]])
    pairs = list(itertools.zip_longest(expected, issued))
    agree = [bool(call and record and call.matches(record)) for call, record in pairs]
    first = agree.index(False)
    call, record = pairs[first]
    found_text = "nothing more" if record is None else record.op
    if call and record and call.op == record.op:
        found_text = _wording(record.op, {name: getattr(record, name) for name in call._details()})
    start = max(first - _MOST_ROWS // 2, 0)
    rows = [(" ", "", "expected", "issued")] + [
        (" " if agree[at] else ">", str(at + 1), str(call or "-"), describe(record) if record else "-")
        for at, (call, record) in list(enumerate(pairs))[start : start + _MOST_ROWS]
    ]
    width = max(len(row[2]) for row in rows)
    table = [f"{mark}{number:>4}  {left:{width}}  {right}" for mark, number, left, right in rows]
    return "\n".join([f"call {first + 1}: expected {call or 'nothing more'}, issued {found_text}", *table])
