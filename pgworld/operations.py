"""The names of collectives, sends and receives, as people write them."""

import re
from typing import Any

from pgworld.errors import UsageError

KINDS = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "gather_into_tensor": "gather",
}
"""Operations that are another's under a different layout, and so match it."""

_WITH_ONE_LAYOUT = (
    "all_reduce",
    "barrier",
    "broadcast",
    "monitored_barrier",
    "recv",
    "reduce",
    "scatter",
    "send",
)
OPERATIONS = sorted([*KINDS, *KINDS.values(), *_WITH_ONE_LAYOUT])
_OTHER_NAMES = {
    "isend": "send",
    "irecv": "recv",
    "receive": "recv",
    "all_gather_single": "all_gather_into_tensor",
    "all_gather_tensor": "all_gather_into_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "gather_single": "gather_into_tensor",
}
_SPELLINGS = {name.replace("_", ""): _OTHER_NAMES.get(name, name) for name in (*OPERATIONS, *_OTHER_NAMES)}


def read_operation(given: Any) -> str:
    """Read `all_reduce`, `AllReduce`, `dist.all_reduce` or that function itself as a name in `OPERATIONS`."""
    name = str(getattr(given, "__name__", given)).strip().lower().rpartition(".")[2]
    if (known := _SPELLINGS.get(re.sub(r"[-_ ]", "", name))) is None:
        raise UsageError.unknown("operation", name, OPERATIONS)
    return known
