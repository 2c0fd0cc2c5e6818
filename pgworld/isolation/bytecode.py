"""Which names a piece of code reads and writes."""

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType

_GLOBAL_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")


@dataclass
class Usage:
    names: set[str] = field(default_factory=set)
    """Globals and attributes alike."""
    global_loads: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    global_stores: set[str] = field(default_factory=set)
    attribute_stores: set[str] = field(default_factory=set)
    dotted_stores: set[tuple[str, ...]] = field(default_factory=set)
    """`a.b.c = ...` as `("a", "b", "c")`."""


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    """Includes the functions, classes and comprehensions that `code` defines."""
    usage, pending = Usage(), [code]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        usage.names.update(code.co_names)
        _read_instructions(code, usage)
    return usage


def _read_instructions(code: CodeType, usage: Usage) -> None:
    chain: tuple[str, ...] = ()
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op in _GLOBAL_STORES:
            usage.global_stores.add(name)
        elif op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            usage.global_loads.add(name)
        elif op == "IMPORT_NAME":
            usage.imports.add(name)
        elif op in _ATTRIBUTE_STORES:
            usage.attribute_stores.add(name)
            if chain and chain[0] != "self":
                usage.dotted_stores.add((*chain, name))
        if op.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")):
            chain = (name[-1] if isinstance(name, tuple) else name,)
        elif op == "LOAD_ATTR" and chain:
            chain += (name,)
        elif op != "EXTENDED_ARG":
            chain = ()
