"""What was communicated."""

from pgworld.trace.records import Record
from pgworld.trace.trace import Trace

__all__ = ["Record", "Trace"]
