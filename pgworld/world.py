"""`World`: ranks and their state, from start to close."""

import ast
import atexit
import contextlib
import hashlib
import linecache
import os
import textwrap
import threading
from collections.abc import Callable, Iterator
from types import CodeType, EllipsisType
from typing import Any, Self, TypeVar

from pgworld.errors import UsageError
from pgworld.failures import RanksNote, ScheduleNote, linked, summary, without_own_frames
from pgworld.faults import Fault
from pgworld.hosts import start_host
from pgworld.hosts.base import Host, Job, Outcome, Sink
from pgworld.options import Options, read_faults
from pgworld.per_rank import PerRank
from pgworld.rank_sets import Ranks, format_ranks, group_ranks, read_ranks
from pgworld.scheduler import current
from pgworld.trace import Trace

T = TypeVar("T")
_MOST_NOTES = 4


class World:
    """`world_size` ranks of `torch.distributed`, whose groups and variables last until `close()`.

    Left out, the size is 4, or that of the torchrun job or the cluster.
    `namespace` is a dict, such as a notebook's, from which ranks read the names that they have not set.
    """

    def __init__(
        self, world_size: int | EllipsisType = ..., *, namespace: dict[str, Any] | None = None, **options: Any
    ) -> None:
        _refuse_inside_rank("start a world")
        self.options = Options.parse(world_size, **options)
        self.failures: dict[int, BaseException] = {}
        """What each rank raised in the last run."""
        self.failed_rank: int | None = None
        """The rank whose frames the last run's error shows."""
        self.output: Sink | None = None
        """If set, it is called with a rank, "stdout" or "stderr", and text, in place of writing that text."""
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._host: Host | None = start_host(self.options, namespace)
        self._trace = self._host.trace
        atexit.register(self._close_at_exit)

    @property
    def size(self) -> int:
        return self.options.world_size

    @property
    def closed(self) -> bool:
        return self._host is None

    @property
    def trace(self) -> Trace:
        """What has been communicated. It can still be read once the world is closed."""
        return self._trace()

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> PerRank[T]:
        """Call `function(*args, **kwargs)` on every rank."""
        return self.run_on(None, function, *args, **kwargs)

    def run_on(
        self, ranks: Ranks | None, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> PerRank[T]:
        """Like `run`, on some of the ranks."""
        if not callable(function):
            raise UsageError(
                f"run takes a function, not {type(function).__name__}. For source code, use exec."
            )
        return self._submit(Job(self.choose_ranks(ranks), function, args, kwargs, sink=self.output))

    def exec(self, source: str, *, ranks: Ranks | None = None, filename: str | None = None) -> PerRank[Any]:
        """Run source code in each rank's namespace. Returns the values of its last line, if an expression."""
        if not isinstance(source, str):
            raise UsageError(f"exec takes source code, not {type(source).__name__}. For a function, use run.")
        return self._submit(Job(self.choose_ranks(ranks), code=_compile(source, filename), sink=self.output))

    def __getitem__(self, name: str) -> PerRank[Any]:
        with self._open() as host:
            values = host.get(name)
        if not values:
            raise KeyError(f"no rank has a variable named {name!r}")
        return PerRank(values.values(), list(values), self.options.real_values)

    def __setitem__(self, name: str, value: Any) -> None:
        """Give each rank its own copy of `value`, or of its own item if `value` is a `PerRank`."""
        if not isinstance(name, str) or not name.isidentifier():
            raise UsageError(f"a variable's name must be an identifier, not {name!r}")
        ranks = self.choose_ranks(value.ranks if isinstance(value, PerRank) else None)
        with self._open() as host:
            host.assign(
                name, dict(zip(ranks, value)) if isinstance(value, PerRank) else dict.fromkeys(ranks, value)
            )

    def __delitem__(self, name: str) -> None:
        with self._open() as host:
            if name not in host.names():
                raise KeyError(f"no rank has set a variable named {name!r}")
            host.delete(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names()

    def names(self) -> list[str]:
        """The variables that any rank has set."""
        with self._open() as host:
            return sorted(host.names())

    _ipython_key_completions_ = names

    def inject(self, *faults: Fault) -> None:
        """Plan faults, counting calls from now."""
        with self._open() as host:
            host.inject(read_faults(faults, self.size))

    def close(self) -> None:
        """End the ranks, and leave the process as it was."""
        _refuse_inside_rank("close a world")
        with self._lock:
            host, self._host = self._host, None
            if host is not None:
                atexit.unregister(self._close_at_exit)
                host.closing_sink = self.output
                host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options = self.options
        where = f"host={options.host_name!r}, device={options.device!r}"
        return f"World({self.size}, backend={options.backend_name!r}, {where}{', closed' * self.closed})"

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            self.close()

    @contextlib.contextmanager
    def _open(self) -> Iterator[Host]:
        _refuse_inside_rank("use a world")
        with self._lock:
            if self._host is None:
                raise UsageError("this world is closed; start a new one with pgworld.World(...)")
            yield self._host

    def choose_ranks(self, ranks: Ranks | None) -> list[int]:
        running = self.options.running_ranks
        if ranks is None:
            return list(running)
        chosen = read_ranks(ranks, self.size)
        if idle := set(chosen) - set(running):
            raise UsageError(f"this world does not run {format_ranks(idle)}; it runs {format_ranks(running)}")
        return chosen

    def _submit(self, job: Job) -> PerRank[Any]:
        with self._open() as host:
            self.failures, self.failed_rank = {}, None
            outcome = host.run(job)
            self.failures = dict(sorted(outcome.failures.items()))
        if outcome.error is not None:
            raise self._annotate(outcome, outcome.error)
        return PerRank((outcome.results[rank] for rank in job.ranks), job.ranks, self.options.real_values)

    def _annotate(self, outcome: Outcome, error: BaseException) -> BaseException:
        if not os.environ.get("PGWORLD_FULL_TRACEBACKS"):
            for failure in (error, *outcome.failures.values()):
                failure.__traceback__ = linked(without_own_frames(failure))
        first = next((rank for rank, failure in outcome.failures.items() if failure is error), None)
        self.failed_rank = outcome.shown_rank if first is None else first
        if first is not None:
            error.add_note(RanksNote(f"raised on rank {first}"))
        others = [(rank, summary(failure)) for rank, failure in self.failures.items() if rank != first]
        for ranks, text in group_ranks(others)[:_MOST_NOTES]:
            what = "the same" if text == summary(error) else text
            error.add_note(RanksNote(f"{format_ranks(ranks)} raised {what}"))
        if (seed := self.options.schedule) is not None and isinstance(error, Exception):
            error.add_note(
                ScheduleNote(f"under schedule={seed}; pass that again to repeat this interleaving")
            )
        return error


def _refuse_inside_rank(action: str) -> None:
    if strand := current():
        raise UsageError(
            f"cannot {action} from inside a rank (rank {strand.owner.rank}). Do that outside; inside, use "
            "dist.new_group for a subset of the ranks."
        )


def _compile(source: str, filename: str | None) -> list[CodeType]:
    source = textwrap.dedent(source.removeprefix("\ufeff").replace("\r\n", "\n"))
    if filename is None:
        filename = f"<ranks {hashlib.blake2b(source.encode(), digest_size=3).hexdigest()}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    tree = ast.parse(source, filename)
    last = tree.body[-1] if tree.body else None
    pieces: list[tuple[Any, str]] = [(tree, "exec")]
    if isinstance(last, ast.Expr):
        tree.body.pop()
        pieces.append((ast.Expression(last.value), "eval"))
    return [compile(piece, filename, mode, dont_inherit=True) for piece, mode in pieces]
