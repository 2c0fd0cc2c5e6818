"""What an exception leaves behind on a rank's thread, which a process would have ended with."""

import contextlib
import sys
import traceback


def clean_up(error: BaseException) -> None:
    """On the rank's own thread, since both kinds belong to it."""
    # tqdm's lock is the whole process's, and stays held if a rank is stopped while it draws a bar.
    kind = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
    for lock in filter(None, (getattr(kind, name, None) for name in ("th_lock", "mp_lock"))):
        with contextlib.suppress(RuntimeError, AssertionError):  # This thread does not hold it, or no longer.
            while True:
                lock.release()
    # In torch 2.11, a checkpointed forward that fails keeps its hooks on until the traceback is dropped.
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint" and "gen" in frame.f_code.co_varnames:
            with contextlib.suppress(Exception):
                frame.f_locals["gen"].close()
