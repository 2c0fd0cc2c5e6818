"""Which names a piece of code reads and writes."""

import dis
import functools
import sys
from dataclasses import dataclass, field
from types import CodeType

_FLAG_BITS = {
    "LOAD_GLOBAL": 1,
    "LOAD_ATTR": int(sys.version_info >= (3, 12)),
    "IMPORT_NAME": 2 * (sys.version_info >= (3, 15)),
}
"""How many low bits of an argument are flags, rather than part of the index of a name."""
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_TAKE_NAMES = {"getattr", "setattr", "vars", "__dict__", "modules", "__import__"}
"""Where these appear, a string may be the name of a variable or a module."""
_LONGEST_NAME = 100
_GLOBAL_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")


@dataclass
class Usage:
    names: set[str] = field(default_factory=set)
    """Globals and attributes alike."""
    global_loads: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    global_stores: set[str] = field(default_factory=set)
    cell_stores: set[str] = field(default_factory=set)
    attribute_stores: set[str] = field(default_factory=set)
    dotted_stores: set[tuple[str, ...]] = field(default_factory=set)
    """`a.b.c = ...` as `("a", "b", "c")`. The first name is empty if the object is computed."""


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    """Includes the functions, classes and comprehensions that `code` defines."""
    usage, pending = Usage(), [code]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        usage.names.update(code.co_names)
        _read_instructions(code, usage)
        words = {
            constant for constant in code.co_consts if type(constant) is str and len(constant) < _LONGEST_NAME
        }
        if not _TAKE_NAMES.isdisjoint(code.co_names):
            usage.names |= words
            usage.imports |= words
        if "globals" in code.co_names:
            usage.global_stores |= {word for word in words if word.isidentifier()}
        if "setattr" in code.co_names:
            usage.attribute_stores |= words
            usage.dotted_stores |= {("", word) for word in words if word.isidentifier()}
    return usage


def _read_instructions(code: CodeType, usage: Usage) -> None:
    """Decoded here, because `dis` would take a third of the time of a small test."""
    chain: tuple[str, ...] = ()
    names, raw, high = code.co_names, code.co_code, 0
    for opcode, low in zip(raw[::2], raw[1::2]):
        if not opcode:  # The room for an instruction's inline cache.
            continue
        op, argument = dis.opname[opcode], high | low
        high = argument << 8 if op == "EXTENDED_ARG" else 0
        if op in _GLOBAL_LOADS:
            chain = (names[argument >> _FLAG_BITS.get(op, 0)],)
            usage.global_loads.add(chain[0])
        elif op == "LOAD_ATTR":
            chain = chain and (*chain, names[argument >> _FLAG_BITS[op]])
        elif op.startswith(("LOAD_FAST", "LOAD_DEREF")):
            chain = (code._varname_from_oparg(argument & 15 if op.count("LOAD") > 1 else argument),)  # type: ignore[attr-defined]
        elif not high:
            if op in _GLOBAL_STORES:
                usage.global_stores.add(names[argument])
            elif op == "STORE_DEREF":
                usage.cell_stores.add(code._varname_from_oparg(argument))  # type: ignore[attr-defined]
            elif op == "IMPORT_NAME":
                usage.imports.add(names[argument >> _FLAG_BITS[op]])
            elif op in _ATTRIBUTE_STORES:
                usage.attribute_stores.add(names[argument])
                if chain[:1] != ("self",):
                    usage.dotted_stores.add((*(chain or [""]), names[argument]))
            chain = ()
