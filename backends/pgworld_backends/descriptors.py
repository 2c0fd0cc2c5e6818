"""Gloo and UCX abort the process, or hang, when they run out of file descriptors while they connect."""

import os
import resource

from pgworld import BackendUnavailableError

_SPARE = 16


def check_descriptors(needed: int, purpose: str) -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    total = len(os.listdir("/dev/fd")) + needed + _SPARE
    if limit != resource.RLIM_INFINITY and total > limit:
        raise BackendUnavailableError(
            f"{purpose} needs {needed:,} more file descriptors, and this process may have only {limit:,} "
            f"open in all. Raise the limit with `ulimit -n {total}`, use fewer ranks, or use "
            "backend='memory', which needs none."
        )
