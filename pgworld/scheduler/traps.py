"""Makes another thread call a function before its next bytecode, or raise an exception."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from pgworld.scheduler.strand import Strand

_POINTER = ctypes.c_void_p
thread_state = ctypes.PYFUNCTYPE(_POINTER)(("PyThreadState_Get", ctypes.pythonapi))
_set_async_error = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, _POINTER)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)
_armed: dict[int, Callable[[], None]] = {}
"""For each thread with a trap, how to take it away."""


def throw(strand: Strand, error: type[BaseException] | None) -> None:
    """Raise `error` in the strand where a signal would be raised. `None` withdraws it."""
    _set_async_error(strand.thread.ident, id(error) if error else None)


def take_delivery() -> None:
    """An exception that was thrown in arrives at the next call of a Python function, such as this."""


def frames_of(strand: Strand) -> list[FrameType]:
    """Innermost first."""
    frames = []
    frame = strand.frame()
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def frame_ids(strand: Strand) -> set[tuple[int, CodeType]]:
    return {(id(frame), frame.f_code) for frame in frames_of(strand)}


def arm(strand: Strand, action: Callable[[], None], only_in: FrameType | None = None) -> None:
    """Have the strand call `action` once, at its next bytecode (in the frame `only_in`, if given)."""
    ident = strand.thread.ident or 0
    disarm(strand)

    def spring(frame: FrameType) -> None:
        if only_in in (None, frame) and (remove := _armed.pop(ident, None)):
            remove()
            action()

    _set_trap(strand, [only_in] if only_in else frames_of(strand), spring)


def disarm(strand: Strand) -> None:
    if remove := _armed.pop(strand.thread.ident or 0, None):
        remove()


if sys.version_info >= (3, 12):
    _springs: dict[int, tuple[Callable[[FrameType], None], set[CodeType]]] = {}

    def _on_instruction(code: CodeType, offset: int) -> None:
        if trap := _springs.get(threading.get_ident()):
            trap[0](sys._getframe(1))

    @functools.cache
    def _tool() -> int:
        # The ids 3 and 4 are the ones that no kind of tool has a claim to.
        tool = next(tool for tool in (4, 3, 5, 2) if sys.monitoring.get_tool(tool) is None)
        sys.monitoring.use_tool_id(tool, "pgworld")
        sys.monitoring.register_callback(tool, sys.monitoring.events.INSTRUCTION, _on_instruction)
        return tool

    _events_lock = threading.RLock()

    def _set_trap(strand: Strand, frames: list[FrameType], spring: Callable[[FrameType], None]) -> None:
        ident, codes = strand.thread.ident or 0, {frame.f_code for frame in frames}

        def remove() -> None:
            with _events_lock:
                del _springs[ident]
                for code in codes.difference(*(others for _, others in _springs.values())):
                    sys.monitoring.set_local_events(_tool(), code, 0)

        with _events_lock:
            _armed[ident], _springs[ident] = remove, (spring, codes)
            for code in codes:
                sys.monitoring.set_local_events(_tool(), code, sys.monitoring.events.INSTRUCTION)

else:

    class _ThreadState(ctypes.Structure):
        """The start of Python 3.11's `PyThreadState`."""

        _fields_ = (
            ("links", _POINTER * 3),
            ("counters", ctypes.c_int * 7),
            ("cframe", _POINTER),
            ("profile_function", _POINTER),
            ("trace_function", _POINTER),
            ("profile_object", _POINTER),
            ("trace_object", _POINTER),
        )

    _set_trace = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, _POINTER)(
        ("_PyEval_SetTrace", ctypes.pythonapi)
    )

    @functools.cache
    def _python_tracer() -> int:
        """The address of the C function behind `sys.settrace`."""
        before = sys.gettrace()
        sys.settrace(lambda *event: None)
        address = _ThreadState.from_address(thread_state()).trace_function
        sys.settrace(before)
        return address

    def _set_trap(strand: Strand, frames: list[FrameType], spring: Callable[[FrameType], None]) -> None:
        state = _ThreadState.from_address(strand.thread_state)
        # A debugger's or coverage's tracer is put back afterwards.
        function, address = state.trace_function, state.trace_object
        other_tracer = ctypes.cast(address, ctypes.py_object).value if address else None
        saved = [(frame, frame.f_trace, frame.f_trace_opcodes) for frame in frames]

        def tracer(frame: FrameType, event: str, argument: Any) -> None:
            spring(frame)

        def remove() -> None:
            for frame, trace, opcodes in saved:
                frame.f_trace, frame.f_trace_opcodes = trace, opcodes
            _set_trace(strand.thread_state, function, id(other_tracer) if address else None)

        _armed[strand.thread.ident or 0] = remove
        for frame in frames:
            frame.f_trace, frame.f_trace_opcodes = tracer, True
        _set_trace(strand.thread_state, _python_tracer(), id(tracer))
