"""Where ranks' calls meet, and wait for each other."""

import collections
import os
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NoReturn

from pgworld.collectives import checks, deadlocks, matching, races, recording, streams, transfer, work
from pgworld.collectives.backend import Backend
from pgworld.collectives.call import Call
from pgworld.collectives.faults import Faults
from pgworld.collectives.groups import Endpoint, Group, Round, members
from pgworld.collectives.strict import Strict
from pgworld.errors import CollectiveError, Error, UsageError
from pgworld.isolation import intra_op
from pgworld.isolation.rank import RankState
from pgworld.options import Options
from pgworld.scheduler import Scheduler, Strand, Wait
from pgworld.scheduler.strand import local
from pgworld.source import Site, find_site

_FRONT_END = (
    "distributed_c10d.py",
    "c10d_logger.py",
    "contextlib.py",
    os.path.join("collectives", "operators.py"),
)
_PEERS = Wait.PEERS


class Exchange:
    """One for each world. Only the strand with the turn calls it, so it needs no lock."""

    def __init__(
        self, options: Options, backend: Backend, scheduler: Scheduler, owners: Sequence[RankState]
    ) -> None:
        self.options, self.backend, self.scheduler = options, backend, scheduler
        self.endpoints = {owner.rank: Endpoint(self, owner) for owner in owners}
        self.default = Group("default", "the default group", range(options.world_size), self.endpoints)
        self.groups: dict[Any, Group] = {"default": self.default}
        self.calls: collections.deque[Call] = collections.deque(maxlen=options.trace_limit)
        """The most recent calls, for the trace."""
        self.call_count = 0
        self.runs = 0
        self.faults = Faults(self, options.faults)
        self.strict = Strict(self) if options.strict else None
        self.store: Any = None
        self.claims: dict[Any, list[Call]] = {}
        """For each group that is being made, the calls of `new_group` so far, members' or not."""
        self.disputes: list[Call] = []
        """One such list, in which the calls name different members."""
        self._last_site, self._last_was_direct = Site(None, 0, ()), True
        self._deferred: list[Round] = []

    def perform(self, call: Call) -> None:
        """Issue a call and wait for it."""
        strand = self._admit(call)
        call.waiters = (strand,)
        call.busy_before_wait = call.busy_before
        if waiters := self._post(call):
            # Ranks go on in order after the program's own collectives. Otherwise it is not worth a hand-over.
            if call.direct and len(waiters) > 1 and call.peer is None:
                self.scheduler.take_turns(strand, waiters)
            else:
                self.scheduler.wake(*waiters)
        self._await(call, strand, call.timeout)

    def start(self, call: Call, handle: Any) -> None:
        """Issue a call and return at once."""
        strand = self._admit(call)
        races.watch(call, handle, self.strict is not None)
        if waiters := self._post(call):
            self.scheduler.wake(*waiters)
            strand.woke_peers = call.direct and not call.point_to_point

    def wait(self, call: Call, timeout: float | None = None) -> None:
        if call.done and local.strand is None:
            call.release()  # The caller has been handed a result, and waits for it.
        if not call.settled:
            strand = self._enter(call)
            call.busy_before_wait = perf_counter() - strand.owner.clock_origin
            if call.done and strand.woke_peers:
                self.scheduler.take_turns(strand)  # So that ranks go on in the order in which they came.
            strand.woke_peers = False
            call.waiters += (strand,)
            self._await(call, strand, timeout)
        elif call.error is not None:
            raise call.error

    def poll(self, call: Call) -> bool:
        if not call.settled:
            strand = self._enter(call)
            if not call.done:
                self.scheduler.poll(strand, call)
                self.flush()
            if call.done:
                self._settle(call)
        return call.settled

    def let_peers_arrive(self, call: Call) -> bool:
        """Wait for as long as any other rank can run. Returns whether the call is done."""
        self.flush()
        if not call.done:
            strand = self._enter(call)
            call.busy_before_wait = perf_counter() - strand.owner.clock_origin
            call.waiters += (strand,)
            self.scheduler.wait_until(strand, call.can_finish, Wait.COURTESY, call)
            self.flush()
        return call.done

    def fail(self, error: CollectiveError) -> NoReturn:
        """A fault in communication ends the run. A rank that could catch it would go on with wrong data."""
        self.scheduler.fail(error)
        assert local.strand is not None
        local.strand.unwind()

    def abandon(self, call: Call, error: BaseException) -> None:
        if not call.done:
            call.done, call.error = True, error
            self.scheduler.wake(*call.waiters)

    def pending(self) -> list[Call]:
        deferred = [call for round in self._deferred for call in round.calls]
        return deferred + matching.unmatched(self.groups.values())

    def recover(self) -> None:
        """After a failed run: cancel what is pending, and make the ranks agree on every count again."""
        cancelled = Error("this operation was cancelled, because the run that started it failed")
        for call in self.pending():
            self.abandon(call, cancelled)
            call.release()
        self._deferred.clear()
        self.claims, self.disputes = {}, []
        self.faults.lost.clear()
        if self.strict:
            self.strict.reset()
        matching.start_afresh(self.groups.values(), self.endpoints.values())
        for endpoint in self.endpoints.values():
            for call in endpoint.watches:
                call.release()
            endpoint.watches.clear()

    def close(self) -> None:
        """Disconnect, and undo the cycles that would keep everything here alive."""
        for group in self.groups.values():
            group.disconnect()
            group.members, group.member_at = [], {}
        for endpoint in self.endpoints.values():
            for process_group, _ in endpoint.process_groups:
                del members[process_group]
            endpoint.process_groups = []
            work.outlive(endpoint)
        self.groups, self.endpoints, self.calls = {}, {}, collections.deque()

    def _enter(self, call: Call) -> Strand:
        strand = local.strand
        if strand is None or strand.owner is not call.member.endpoint.owner:
            user = "a thread that belongs to no rank" if strand is None else f"rank {strand.owner.rank}"
            raise UsageError(f"this process group is rank {call.rank}'s, and cannot be used by {user}")
        if self.scheduler.failure is not None and not call.done:
            strand.unwind()
        return strand

    def _admit(self, call: Call) -> Strand:
        call.strand = strand = self._enter(call)
        scheduler, site = self.scheduler, find_site(sys._getframe(3))
        # Ranks take turns at one line. The fewer objects the trace keeps, the less the collector visits.
        if site[0] is not self._last_site[0] or site != self._last_site:
            self._last_site = site
            self._last_was_direct = not site.through or site.through[-1].co_filename.endswith(_FRONT_END)
        call.site, call.direct = self._last_site, self._last_was_direct
        if site[0] is None and strand.started_at:
            call.site = strand.started_at._replace(through=site.through)
        if scheduler.random is not None and scheduler.random.random() < 0.5:
            scheduler.take_turns(strand)
        if self.faults.planned:
            self.faults.before(call)
        scheduler.progress += 1
        call.issued_at = now = perf_counter()
        call.busy_before = now - strand.owner.clock_origin
        call.run = self.runs
        return strand

    def _post(self, call: Call) -> Sequence[Strand]:
        """Match the call. If that completes something, returns the strands that were waiting for it."""
        if call.op != "new_group":
            self.calls.append(call)
            self.call_count += 1
            for recorder in call.member.endpoint.recorders:
                recorder.append(call)
            if call.op in ("send", "recv"):
                return self._post_message(call)
        round = matching.join_round(call)
        if self.faults.lost and self.faults.cut_off(call):
            return ()
        if self.strict:
            self.strict.on_collective(call)
        return () if round.missing else self._complete(round)

    def _post_message(self, call: Call) -> Sequence[Strand]:
        call.member.messages = call.sequence_number = call.member.messages + 1
        if self.faults.lost and self.faults.cut_off(call):
            return ()
        if self.strict:
            self.strict.on_message(call)
        # NCCL ignores tags, so `strict` pairs messages in order, and then compares their tags.
        round = matching.pair_message(call, self.strict is not None, self.scheduler.random)
        return () if round is None else self._complete(round)

    def _complete(self, round: Round) -> Sequence[Strand]:
        if error := checks.inspect(round) or (self.strict and self.strict.on_match(round)):
            self.fail(error)
        random = self.scheduler.random
        if random is not None:
            if not any(local.strand in call.waiters for call in round.calls) and random.random() < 0.5:
                self._deferred.append(round)
                for call in round.calls:
                    call.put_off = True
                    self.scheduler.wake(*call.waiters)  # The data moves when one of them next runs.
                return ()
            self.flush()
        return self._move(round)

    def flush(self) -> None:
        """Let the transfers that a schedule put off take place."""
        while self._deferred:
            self.scheduler.wake(*self._move(self._deferred.pop(0)))

    def _move(self, round: Round) -> list[Strand]:
        calls, agreement, strand = round.calls, round.agreement, local.strand
        assert strand is not None
        group = calls[0].member.group
        if agreement.on_gpu:
            streams.drain(calls)
        watched = races.overlapping(calls)
        if watched and (error := races.first_change(watched)):
            self.fail(error)
        if agreement.large:
            for call in calls:
                intra_op.widen(call.member.endpoint.owner)
        for call in calls if self.options.trace_data else ():
            call.before = recording.copies_of(call.inputs)
        began = perf_counter()
        strand.held += 1
        try:
            if calls[0].op != "new_group":
                if group.communicator is None:
                    group.communicator = self.backend.connect(group.ranks)
                transfer.move(group.communicator, round)
                if agreement.on_gpu:
                    streams.drain(calls)
        except Exception as error:
            for call in calls:
                self.abandon(call, error)
            raise
        finally:
            strand.held -= 1
            # Moving everyone's data is not this rank's work.
            strand.owner.clock_origin += perf_counter() - began
        for watch in watched:
            watch.refresh()
        waiters: list[Strand] = []
        for call in calls:
            call.done = True
            waiters += call.waiters
            if self.options.trace_data:
                call.after = recording.copies_of(call.outputs)
        return waiters

    def _await(self, call: Call, strand: Strand, timeout: float | None) -> None:
        if not (call.done or self.scheduler.wait_until(strand, call.can_finish, _PEERS, call, timeout)):
            call.member.endpoint.watches.pop(call, None)  # The program may give up on it now.
            raise deadlocks.timed_out(call, timeout or 0.0)
        if self._deferred:
            self.flush()
        self._settle(call)
        if call.error is not None:
            raise call.error

    def _settle(self, call: Call) -> None:
        call.resumed_at = perf_counter()
        if call.member.endpoint.watches and not call.settled:
            for watch in races.completed_by(call):
                error = watch.call.error is None and watch.change()
                watch.call.release()
                if error:
                    self.fail(error)
        call.release()
