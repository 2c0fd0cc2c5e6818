"""Turns the reports of ranks in other processes into one outcome, and their calls into one trace."""

import collections
import pickle
import re
import time
from collections.abc import Sequence
from typing import Any

from pgworld.collectives import deadlocks, recording, reports
from pgworld.errors import RunTimeoutError, UsageError
from pgworld.hosts.base import Outcome, rank_to_show, timed_out
from pgworld.hosts.shipping.exceptions import make_traceback
from pgworld.hosts.worker import notices, standing
from pgworld.hosts.worker.ledger import Entry, find_mismatch
from pgworld.hosts.worker.worker import Report
from pgworld.options import Options
from pgworld.trace import Record, Trace

_LOST_PEER = re.compile(
    "gloo.transport|Connection (closed|reset) by peer|pair closure|communicator was aborted|ncclRemoteError"
)


def load(data: bytes, label: str) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise UsageError(
            f"{label} cannot be unpickled outside its rank ({type(error).__name__}: {error}). "
            "Take from it what you need inside the rank, such as a state_dict()."
        ) from None


def conclude(
    options: Options, ranks: Sequence[int], answers: dict[int, Any], cause: BaseException | None
) -> Outcome:
    """`answers` holds a `Report`, or the error that took its place. `cause` is what the caller saw itself."""
    outcome = Outcome()
    echoes: dict[int, BaseException] = {}
    done = {rank: answer for rank, answer in sorted(answers.items()) if isinstance(answer, Report)}
    outcome.failures = {rank: answer for rank, answer in sorted(answers.items()) if rank not in done}
    for rank, report in done.items():
        try:
            if report.error is not None:
                error = load(report.error, "the rank's exception")
                # Losing a peer follows from whatever ended that peer's run.
                is_echo = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
                (echoes if is_echo else outcome.failures)[rank] = error
            elif report.result is not None:
                outcome.results[rank] = load(report.result, "the result")
        except UsageError as error:
            if report.shown_as is None:
                outcome.failures[rank] = error
        if report.shown_as is not None:
            outcome.results.setdefault(rank, report.shown_as)

    verdict = next((report.verdict for report in done.values() if report.verdict), None)
    kind = verdict.kind if verdict else None
    if isinstance(cause, KeyboardInterrupt):
        outcome.error = cause
    elif kind == "timeout" or isinstance(cause, RunTimeoutError):
        stacks = dict.fromkeys(ranks, "  (not answering)\n") | {rank: done[rank].stack for rank in done}
        outcome.error = timed_out(options.timeout, {r: stacks[r] for r in ranks if r not in outcome.results})
    elif verdict and kind == "mismatch":
        outcome.error = _mismatch(verdict.evidence)
    elif verdict and kind == "deadlock":
        outcome.error = deadlocks.explain(standing.as_exchange(verdict.evidence), ranks)
    elif kind == "interrupt" and not outcome.failures:
        outcome.error = KeyboardInterrupt()
    else:
        outcome.failures = outcome.failures or echoes
        outcome.error = next(iter(outcome.failures.values()), None)
        return outcome
    unwound = {rank: report.unwound_at for rank, report in done.items() if report.unwound_at}
    if unwound and outcome.error is not None:
        outcome.shown_rank = rank_to_show(outcome.error, unwound)
        outcome.error.__traceback__ = make_traceback(unwound[outcome.shown_rank])
    return outcome


def _mismatch(entries: list[Entry]) -> BaseException | None:
    calls = [notices.read(entry.line).call(entry.sequence_number) for entry in entries]
    if calls[0].members is not None:
        return reports.mismatch(sorted(calls, key=lambda call: call.rank), "members")
    return find_mismatch(calls)


class Calls:
    """The calls that ranks have reported. They become records only if someone asks for the trace."""

    def __init__(self, options: Options) -> None:
        self._size, self._count = options.world_size, 0
        self._calls: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=options.trace_limit)
        self._worked: collections.deque[Any] = collections.deque(maxlen=options.trace_limit)
        self._from_wall_clock = time.perf_counter() - time.time()

    def add(self, run: int, answers: dict[int, Any]) -> None:
        done = [answer for answer in answers.values() if isinstance(answer, Report)]
        worked = {rank: getattr(answer, "worked", None) for rank, answer in answers.items()}
        self._worked += [((run, rank), seconds) for rank, seconds in worked.items() if seconds is not None]
        self._calls += sorted((call for report in done for call in report.calls), key=lambda call: call[0])
        self._count += sum(report.call_count for report in done)

    def trace(self, runs: int) -> Trace:
        records = [self._record(*call) for call in self._calls]
        return Trace(records, self._size, self._count - len(records), runs, worked=dict(self._worked))

    def _record(self, issued_at: float, line: bytes, number: int, *facts: Any) -> Record:
        call = notices.read(line).call(number)
        call.issued_at = issued_at + self._from_wall_clock
        call.peer, call.run, call.busy_before, call.busy_before_wait, call.before, call.after = facts
        return recording.to_record(call)
