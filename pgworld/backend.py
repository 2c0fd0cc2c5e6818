"""Everything that a backend plug-in may use. `docs/plugins.md` describes it."""

from pgworld.collectives.backend import (
    Backend,
    Communicator,
    Part,
    ProcessCommunicator,
    StandIn,
    spare_all_but,
)
from pgworld.collectives.own_process import register

__all__ = ["Backend", "Communicator", "Part", "ProcessCommunicator", "StandIn", "register", "spare_all_but"]
