"""The host whose ranks are threads of this process."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pgworld.collectives import creation, deadlocks, races, recording, reports, work
from pgworld.collectives.backend import backend_class
from pgworld.collectives.exchange import Exchange
from pgworld.errors import CollectiveError, Error, InjectedFault, RunTimeoutError
from pgworld.faults import Fault
from pgworld.hosts.base import Host, Job, Outcome, rank_to_show, timed_out
from pgworld.hosts.hooks import hooks
from pgworld.isolation import compiled_autograd, leftovers, output
from pgworld.isolation.copies import Survey
from pgworld.isolation.rank import RankState
from pgworld.isolation.world_state import Isolation
from pgworld.options import Options
from pgworld.scheduler import Scheduler, Strand, Supervisor, Unwind, current, floor, lending, stalls, traps
from pgworld.scheduler.threads import MainThread, runs_users_code
from pgworld.source import format_stack
from pgworld.trace import Trace


class ThreadHost(Host):
    def __init__(self, options: Options, namespace: dict[str, Any] | None) -> None:
        self.options = options
        self._threads: dict[int, MainThread] = {}
        self._started: set[int] = set()
        self._taking_part: Sequence[int] = ()
        self._worked: collections.deque[tuple[tuple[int, int], float]] = collections.deque(
            maxlen=options.trace_limit
        )
        kind = backend_class(options)
        with floor, contextlib.ExitStack() as undo:
            self.backend = kind(options)
            undo.callback(self.backend.close)
            patches = hooks.acquire(options.strict)
            undo.callback(hooks.release)
            self.isolation = Isolation(options, patches, namespace)
            self._ranks = {state.rank: state for state in self.isolation.ranks}
            self.scheduler = Scheduler(self.isolation.install, options.schedule)
            self.exchange = Exchange(options, self.backend, self.scheduler, self.isolation.ranks)
            self._calls = self.exchange.calls
            undo.callback(self._end_threads)
            with self.scheduler.cores.staying_put():
                for rank, state in self._ranks.items():
                    state.endpoint = self.exchange.endpoints[rank]
                    self._main_thread(state)
            if floor.interrupts:
                raise floor.interrupts.pop()
            undo.pop_all()
            hooks.before_shutdown.append(self.close)

    def run(self, job: Job) -> Outcome:
        with floor, output.routed() if job.sink else contextlib.nullcontext():
            isolation, states = self.isolation, [self._ranks[rank] for rank in job.ranks]
            isolation.sink = job.sink
            self.exchange.runs += 1
            isolation.before_run()
            if job.function is None:
                isolation.namespace.open()
            values = [job.function, *job.args, *job.kwargs.values()]
            versions = isolation.bindings.prepare(values, job.code, states)
            isolation.namespace.refresh()
            tasks = {state: self._task(job, state, own) for state, own in zip(states, versions)}
            del versions
            return self._supervise(tasks, self.options.timeout)

    def _task(self, job: Job, state: RankState, values: list[Any]) -> Callable[[], Any]:
        if job.function is None:
            return lambda: [self.isolation.namespace.evaluate(state, code) for code in job.code][-1]
        function, args, named = values[0], values[1 : 1 + len(job.args)], values[1 + len(job.args) :]
        return partial(function, *args, **dict(zip(job.kwargs, named)))

    def _supervise(self, tasks: dict[RankState, Callable[[], Any]], timeout: float | None) -> Outcome:
        scheduler, outcome = self.scheduler, Outcome()
        self._taking_part = [state.rank for state in tasks]
        unwound: dict[int, BaseException] = {}
        for state, task in tasks.items():
            self._main_thread(state).submit(partial(self._perform, state, task, outcome, unwound))
        tasks.clear()
        scheduler.reseed()
        Supervisor(scheduler, self, timeout).run(lambda: not scheduler.busy)
        self.isolation.after_run()
        error, scheduler.failure = scheduler.failure, None
        if error is None and not self.exchange.faults.lost:
            error = deadlocks.pending_mismatch(self.exchange) or races.dropped(
                self.exchange.endpoints.values()
            )
        if error is not None or self.exchange.faults.lost:
            self.exchange.recover()
            self.isolation.after_failure()
        if error is not None and error.__traceback__ is None and unwound:
            # Show where a rank was, and let a debugger open that frame.
            outcome.shown_rank = rank_to_show(error, unwound)
            error.__traceback__ = unwound[outcome.shown_rank].__traceback__
        outcome.error = error
        if len(scheduler.strands) > len(self._threads):
            lending.local.borrowers.add(self._borrow)
        return outcome

    def _borrow(self, enough: Callable[[], bool]) -> bool:
        def any_restless() -> bool:
            return any(map(stalls.is_restless, list(self.scheduler.strands)))

        with floor:
            if len(self.scheduler.strands) <= len(self._threads):
                lending.local.borrowers.discard(self._borrow)
            if self.scheduler.busy or self.scheduler.failure is not None or not any_restless():
                return False
            self.isolation.sink = None
            self.isolation.before_run()
            Supervisor(self.scheduler, self).run(lambda: enough() or not any_restless())
            self.isolation.after_run()
            # A fault stays, and ends the next run. An interrupt is the caller's at once.
            if (error := self.scheduler.failure) is not None and not isinstance(error, CollectiveError):
                self.scheduler.failure = None
                self.exchange.recover()
                raise error
            return True

    def _main_thread(self, state: RankState) -> MainThread:
        thread = self._threads.get(state.rank)
        if thread is None or not thread.strand.main:
            try:
                thread = self._threads[state.rank] = MainThread(self.scheduler, state)
            except RuntimeError as error:
                raise Error(f"this system will not start a thread for rank {state.rank}: {error}") from None
        return thread

    def _perform(
        self, state: RankState, task: Callable[[], Any], outcome: Outcome, unwound: dict[int, BaseException]
    ) -> None:
        strand = current()
        assert strand is not None
        try:
            if state.rank not in self._started:
                self._started.add(state.rank)
                self.isolation.start_rank(state)
            creation.provide_default_group(state.endpoint)
            self.isolation.start_job(state)
            state.clock_origin = time.perf_counter()
            try:
                strand.held = strand.interruptible_holds = 0
                if strand.doomed:
                    strand.unwind()
                result = task()
            finally:
                strand.held, strand.interruptible_holds = 1, 0
                traps.take_delivery()
            outcome.results[state.rank] = result
            self._worked.append(((self.exchange.runs, state.rank), time.perf_counter() - state.clock_origin))
            self.exchange.flush()
        except BaseException as error:
            leftovers.clean_up(error)
            # A library may have turned the Unwind into an exception of its own.
            if isinstance(error, Unwind) or strand.unwound or not strand.main:
                unwound[state.rank] = error
            elif isinstance(error, InjectedFault) and state.rank in self.exchange.faults.lost:
                outcome.results[state.rank] = error
            else:
                compiled_autograd.explain(error)
                outcome.failures[state.rank] = error
                self.scheduler.fail(error, at_once=False)

    # What the supervisor asks for.

    def deadlock(self) -> CollectiveError:
        return deadlocks.explain(self.exchange, self._taking_part)

    def timeout(self) -> RunTimeoutError:
        busy = sorted(self.scheduler.busy, key=lambda strand: strand.owner.rank)
        stacks = {
            strand.owner.rank: format_stack(strand.frame()) or "  (waiting for its turn)\n" for strand in busy
        }
        return timed_out(self.options.timeout, stacks)

    def notice(self, seconds: float) -> None:
        headline = f"pgworld: no rank has communicated for {seconds:.0f} s. Still waiting, because:"
        print(headline, *reports.table(deadlocks.activity(self.exchange)), sep="\n", file=sys.stderr)

    # The ranks' variables.

    def get(self, name: str) -> dict[int, Any]:
        with floor:
            self.isolation.namespace.open()
            self.isolation.bindings.prepare(
                [], [compile(name, "<name>", "eval")] if name.isidentifier() else [], []
            )
            self.isolation.namespace.refresh()
            found = {rank: self.isolation.namespace.variables(state) for rank, state in self._ranks.items()}
            return {rank: variables[name] for rank, variables in found.items() if name in variables}

    def assign(self, name: str, values: dict[int, Any]) -> None:
        with floor:
            surveys = {id(value): value for value in values.values()}
            self.isolation.bindings.prepare(list(surveys.values()), [], [])
            surveys = {key: Survey(value) for key, value in surveys.items()}
            for rank, value in values.items():
                own = self.isolation.bindings.copy(surveys[id(value)], {}, name)
                self.isolation.namespace.assign(self._ranks[rank], name, own)

    def delete(self, name: str) -> None:
        with floor:
            for state in self._ranks.values():
                self.isolation.namespace.delete(state, name)

    def names(self) -> set[str]:
        with floor:
            return {name for state in self._ranks.values() for name in self.isolation.namespace.own(state)}

    def trace(self) -> Trace:
        exchange, options = self.exchange, self.options
        records = list(map(recording.to_record, self._calls))
        dropped, worked = exchange.call_count - len(records), dict(self._worked)
        return Trace(
            records, options.world_size, dropped, exchange.runs, worked=worked, real=options.real_values
        )

    def inject(self, faults: Sequence[Fault]) -> None:
        self.exchange.faults.plan(faults)

    # Closing.

    def close(self) -> None:
        with floor, contextlib.ExitStack() as last:
            if self.close not in hooks.before_shutdown:
                return
            hooks.before_shutdown.remove(self.close)
            last.callback(lending.local.borrowers.discard, self._borrow)
            last.callback(hooks.release)
            last.callback(self.backend.close)
            last.callback(self._end_threads)
            exiting = [
                s for s in self._ranks.values() if s.exit_functions or any(map(_delays_exit, s.strands))
            ]
            if exiting:
                self.isolation.sink = self.closing_sink
                with output.routed() if self.closing_sink else contextlib.nullcontext():
                    self.isolation.before_run()
                    self._supervise({state: partial(_exit, state) for state in exiting}, self.options.timeout)

    def _end_threads(self) -> None:
        scheduler = self.scheduler
        for rank, main in self._threads.items():
            if errand := work.unregister_finished(self.exchange.endpoints[rank]):
                main.strand.errands.append(errand)
        self.exchange.recover()
        threads = [strand.thread for strand in scheduler.strands]
        for main in self._threads.values():
            if main.strand.main:
                main.submit(None)
        # A process's threads die with it. A library's may serve everyone, so those go on as ordinary threads.
        for strand in [strand for strand in scheduler.strands if not strand.main and runs_users_code(strand)]:
            strand.doomed = True
            scheduler.wake(strand)
        if all(strand.main for strand in scheduler.strands):
            self.isolation.stop_swapping()
        scheduler.failure = Unwind()
        Supervisor(scheduler, self).run(lambda: not scheduler.busy)
        if not isinstance(scheduler.failure, Unwind | None):
            floor.interrupts.append(scheduler.failure)
        survivors = list(scheduler.strands)
        for strand in survivors:
            scheduler.release(strand)
        for thread in set(threads) - {strand.thread for strand in survivors}:
            thread.join()

        self._threads.clear()
        self.exchange.close()
        self.isolation.close()
        if not survivors:
            self.isolation.dismantle()


def _delays_exit(strand: Strand) -> bool:
    return not strand.main and not strand.thread.daemon and not strand.doomed and stalls.is_restless(strand)


def _exit(state: RankState) -> None:
    """What a process does at its end: wait for its threads, then call its exit functions."""
    while any(map(_delays_exit, state.strands)):
        time.sleep(0.002)
    while state.exit_functions:
        try:
            state.exit_functions.pop()()
        except Exception:
            sys.excepthook(*sys.exc_info())
