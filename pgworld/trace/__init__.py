"""What was communicated, and what it would cost."""

from pgworld.trace.records import Record
from pgworld.trace.trace import Trace

__all__ = ["Record", "Trace"]
