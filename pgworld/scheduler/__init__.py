"""Threads that take turns. Knows nothing of torch."""

from pgworld.scheduler.floor import floor
from pgworld.scheduler.strand import Owner, Strand, Unwind, Wait, at_prompt, current, holding_turn
from pgworld.scheduler.supervisor import Supervisor
from pgworld.scheduler.turns import Scheduler

__all__ = [
    "Owner",
    "Scheduler",
    "Strand",
    "Supervisor",
    "Unwind",
    "Wait",
    "at_prompt",
    "current",
    "floor",
    "holding_turn",
]
