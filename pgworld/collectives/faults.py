"""Carries out injected faults."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch.distributed as dist

from pgworld.collectives import reports
from pgworld.collectives.call import Call
from pgworld.errors import InjectedFault
from pgworld.faults import Delay, Fault
from pgworld.rank_sets import format_ranks

if TYPE_CHECKING:
    from pgworld.collectives.exchange import Exchange


class Faults:
    def __init__(self, exchange: "Exchange", faults: Iterable[Fault]) -> None:
        self._exchange = exchange
        self.planned: dict[Fault, int] = {}
        """How many more calls each fault waits for."""
        self.lost: set[int] = set()
        self.plan(faults)

    def plan(self, faults: Iterable[Fault]) -> None:
        self.planned |= {fault: fault.at for fault in faults}

    def before(self, call: Call) -> None:
        for fault in list(self.planned):
            if (
                fault.rank != call.rank
                or call.op == "new_group"
                or fault.op not in (None, call.op, call.signature.kind)
            ):
                continue
            self.planned[fault] -= 1
            if not self.planned[fault]:
                del self.planned[fault]
                if isinstance(fault, Delay):
                    time.sleep(fault.seconds)
                else:
                    self._lose(call)

    def _lose(self, call: Call) -> None:
        self.lost.add(call.rank)
        self._exchange.flush()
        for pending in self._exchange.pending():
            self.cut_off(pending)
        raise InjectedFault(f"rank {call.rank} was made to fail at {reports.describe(call)}")

    def cut_off(self, call: Call) -> bool:
        """Fail the call if it needs a rank that is lost."""
        ranks = set(call.member.group.ranks)
        if call.peer is not None:
            ranks = {call.member.group.ranks[call.peer]}
        elif call.point_to_point and ranks - self.lost - {call.rank}:
            ranks = set()  # A receive from any rank needs only one sender.
        error: Exception
        if call.rank in self.lost:
            error = InjectedFault(f"rank {call.rank} was made to fail earlier in this run")
        elif lost := ranks & self.lost:
            error = dist.DistBackendError(f"Connection closed by peer: {call.op} lost {format_ranks(lost)}")
        else:
            return False
        self._exchange.abandon(call, error)
        return True
