"""In the caller's process: sends code to ranks, with those of the caller's variables that it names.

A variable is sent again only when the caller has changed it, so what a rank does to its copy lasts.
"""

import collections
import contextlib
import dis
import functools
import linecache
import sys
import types
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
import xxhash

from pgworld.hosts.shipping import scopes
from pgworld.hosts.shipping.pickling import Pickler, refusal
from pgworld.hosts.shipping.scopes import NAMESPACE, Parcel, Variable
from pgworld.isolation.bytecode import usage_of
from pgworld.isolation.changes import Snapshot
from pgworld.isolation.copies import Survey, is_users_class
from pgworld.source import Origin, origin_of

_ADVICE = "It cannot be sent to the ranks' processes, so create it inside the rank."
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_borrowers: collections.Counter[int] = collections.Counter()


@dataclass
class _Loan:
    snapshot: Snapshot
    fingerprint: object
    needs: list[Variable]
    sent: bool

    @property
    def survey(self) -> Survey:
        return self.snapshot.survey


class _Reference:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> Any:
        return scopes.scope, self._arguments


class _Packer(Pickler):
    """Leaves out the globals of functions, and lists them in `needs`.

    What is in `known` is sent as its id. What is in `lasting` is listed in `kept`, and so are storages,
    since another variable in the same parcel may be a view.
    """

    def __init__(
        self, lender: "Lender", parcel: Parcel, known: Container[int] = (), lasting: Container[int] = ()
    ) -> None:
        super().__init__()
        self._lender, self._parcel, self._known, self._lasting = lender, parcel, known, lasting
        self.needs: list[Variable] = []
        self.classes: dict[int, type] = {}
        self.kept: dict[int, Any] = {}
        self._registrations = contextlib.ExitStack()
        if known or lasting:  # It is called for every object, down to each number.
            self.persistent_id = self._token_of

    def pack(self, value: Any) -> bytes:
        with self._registrations:
            # These dicts are full only once `value` has been pickled, and are read after that.
            return self.dumps((value, _Later(self.kept), _Later(self.classes)))

    def _token_of(self, value: Any) -> int | None:
        if id(value) in self._known:
            return id(value)
        if id(value) in self._lasting or (self._lasting and type(value) is torch.UntypedStorage):
            self.kept[id(value)] = value
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CODE):
            self._choose_by_value(value.__name__ if isinstance(value, types.ModuleType) else value.__module__)
        elif isinstance(value, types.CodeType):
            self._lender.add_source(value.co_filename, self._parcel)
        recipe = super().reducer_override(value)
        if recipe is NotImplemented or len(recipe) < 6:
            return recipe
        if isinstance(value, type):
            self.classes[id(value)] = value
            if self._lender.in_process:  # Unpickling it here would overwrite its methods.
                return scopes.callers_class, (id(value),)
        elif isinstance(value, types.FunctionType):
            make, (code, identity, *rest), (attributes, slots), *finish = recipe
            key = self._lender.key_of(value.__globals__)
            self.needs += [(key, name) for name in _global_reads(code)]
            arguments = (code, _Reference(key, identity), *rest)
            return make, arguments, (attributes, slots | {"__globals__": {}}), *finish
        return recipe

    def _choose_by_value(self, name: str | None) -> None:
        module = sys.modules.get(name or "")
        if (
            module
            and name not in cloudpickle.list_registry_pickle_by_value()
            and self._lender.must_send(module)
        ):
            self._parcel.sent_modules.add(module.__name__)
            cloudpickle.register_pickle_by_value(module)
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)


class _Later:
    def __init__(self, items: dict[int, Any]) -> None:
        self._items = items

    def __reduce__(self) -> Any:
        return dict, (list(self._items.items()),)


class Lender:
    """Remembers what some ranks have been sent. `ranks_can_import` is given a module's name."""

    def __init__(
        self, namespace: dict[str, Any] | None, ranks_can_import: Callable[[str], bool], in_process: bool
    ) -> None:
        self.in_process = in_process
        self._scopes: dict[Hashable, dict[str, Any]] = {NAMESPACE: {} if namespace is None else namespace}
        self._ranks_can_import = functools.cache(ranks_can_import)
        self._loans: dict[Variable, _Loan] = {}
        self._kept: dict[int, Any] = {}
        """The objects of which ranks have lasting copies."""
        self._sources: dict[str, list[str]] = {}
        self._classes: set[int] = set()

    def pack(self, values: Mapping[str, Any], code: Sequence[types.CodeType] = ()) -> Parcel:
        """A parcel that opens as the list of `values`, whose keys say what to call them in an error."""
        parcel, items = Parcel(), list(values.values())
        before = self._loans.copy(), self._kept.copy(), self._sources.copy()
        try:
            parcel.payload = self._pickle(packer := _Packer(self, parcel), items, values)
            needs = packer.needs + [(NAMESPACE, name) for piece in code for name in _global_reads(piece)]
            reached = self._lend(needs, parcel)
            for piece in code:
                parcel.modules |= self._submodules(piece)
            # An argument is copied afresh for each call, unless the same call also reaches it by name.
            named = {key for variable in reached for key in self._loans[variable].survey.owned}
            if named and (both := named & Survey(items).owned.keys() & self._kept.keys()):
                parcel.payload = self._pickle(_Packer(self, parcel, both), items, values)
        except BaseException:
            self._loans, self._kept, self._sources = before
            raise
        return parcel

    def _pickle(self, packer: _Packer, value: Any, parts: Mapping[str, Any]) -> bytes:
        try:
            data = packer.pack(value)
        except Exception:
            for label, part in parts.items():
                try:
                    self._try(part)
                except Exception:
                    raise refusal(part, label, self._try, _ADVICE) from None
            raise
        _borrowers.update(packer.classes.keys() - self._classes)
        self._classes |= packer.classes.keys()
        scopes.callers_classes.update(packer.classes)
        return data

    def _try(self, value: Any) -> bytes:
        sources = self._sources.copy()
        try:
            return _Packer(self, Parcel()).pack(value)
        finally:
            self._sources = sources

    def _lend(self, needs: list[Variable], parcel: Parcel) -> set[Variable]:
        # What ranks keep in their variables may call functions that an earlier run sent, so check those too.
        reached: set[Variable] = set()
        outdated = {key for loan in self._loans.values() for key in self._outdated(loan)}
        earlier, self._kept = self._kept, {key: v for key, v in self._kept.items() if key not in outdated}
        for pending, seen in ((needs, reached), (list(self._loans), set())):
            while pending:
                variable = pending.pop()
                if variable not in seen and (seen is reached or variable not in reached):
                    seen.add(variable)
                    pending += self._update(variable, parcel, outdated)
        on_ranks = earlier.keys() | self._kept.keys()
        self._forget_unused()
        parcel.forgotten = list(on_ranks - self._kept.keys())
        return reached & self._loans.keys()

    def take_back(self, variables: set[Variable]) -> None:
        """No rank could unpickle these, so their parts must be sent in full the next time."""
        for variable in variables & self._loans.keys():
            if self._loans[variable].sent:
                del self._loans[variable]
                self._forget_unused()

    def _forget_unused(self) -> None:
        in_use = {key for loan in self._loans.values() for key in loan.survey.copied}
        self._kept = {key: value for key, value in self._kept.items() if key in in_use}

    def _outdated(self, loan: _Loan) -> set[int]:
        outdated, survey = loan.snapshot.outdated(), loan.survey
        if loan.sent and self._fingerprint(survey) != loan.fingerprint:
            outdated |= ({id(survey.root)} | survey.outline.keys()) - survey.owned.keys()
        return outdated

    def _update(self, variable: Variable, parcel: Parcel, outdated: set[int]) -> list[Variable]:
        key, name = variable
        loan = self._loans.get(variable)
        if name not in self._scopes[key] or name == "__builtins__":
            if self._loans.pop(variable, None):
                parcel.loans.append((variable, None))
            return []
        value = self._scopes[key][name]
        if loan and value is loan.survey.root and id(value) not in outdated:
            return loan.needs
        survey = Survey(value)
        snapshot, fingerprint = Snapshot(survey, inside_too=key != NAMESPACE), self._fingerprint(survey)
        packer = _Packer(self, parcel, self._kept, survey.copied)
        try:
            data = self._pickle(packer, value, {f"the variable {name}": value})
        except Exception as error:
            parcel.loans.append((variable, error))  # type: ignore[arg-type]
            self._loans[variable] = _Loan(snapshot, None, [], sent=False)
            return []
        parcel.loans.append((variable, data))
        self._kept |= packer.kept
        # Functions in the parts that ranks have already were not seen again.
        needs = list(dict.fromkeys(packer.needs + (loan.needs if loan and value is loan.survey.root else [])))
        self._loans[variable] = _Loan(snapshot, fingerprint, needs, sent=True)
        return needs

    def _fingerprint(self, survey: Survey) -> object:
        """Tells changes in what a survey does not look into, such as a class or a data frame."""
        shared = survey.shared.values()
        classes = [kind for kind in shared if isinstance(kind, type) and is_users_class(kind)]
        members = [id(v) for kind in classes for name, v in vars(kind).items() if name != "__slotnames__"]
        opaque = [value for value in shared if not isinstance(value, _CODE)]
        with contextlib.suppress(Exception):
            return members, opaque and xxhash.xxh3_128_digest(self._try(opaque))
        return None

    def _submodules(self, code: types.CodeType) -> set[str]:
        names = usage_of(code).names
        visible = {"torch": sys.modules["torch"], "dist": sys.modules["torch.distributed"]}
        values = (self._scopes[NAMESPACE].get(name, visible.get(name)) for name in names)
        pending, found = [v.__name__ for v in values if isinstance(v, types.ModuleType)], set()
        while pending:
            parent = pending.pop()
            children = [f"{parent}.{name}" for name in names]
            pending += [child for child in children if getattr(sys.modules.get(child), "__spec__", None)]
            if "." in parent and not self.must_send(sys.modules[parent]):
                found.add(parent)
        return found

    def key_of(self, variables: dict[str, Any]) -> Hashable:
        key = NAMESPACE if variables is self._scopes[NAMESPACE] else id(variables)
        self._scopes[key] = variables
        return key

    def must_send(self, module: types.ModuleType) -> bool:
        """Whether the ranks would not get this module by importing it."""
        file = vars(module).get("__file__")
        if "@pytest_ar" in vars(module) and origin_of(file or "") == Origin.USER:
            return True
        if module.__name__ == "__main__" or (file and origin_of(file) != Origin.USER):
            return False
        made_by_hand = file is None and vars(module).get("__spec__") is None and "." not in module.__name__
        return bool(file or made_by_hand) and not self._ranks_can_import(module.__name__)

    def add_source(self, file: str, parcel: Parcel) -> None:
        lines = linecache.getlines(file)
        if lines and self._sources.get(file) is not lines:
            parcel.sources[file] = self._sources[file] = lines

    def close(self) -> None:
        _borrowers.subtract(self._classes)
        for token in self._classes:
            if not _borrowers[token]:
                del _borrowers[token], scopes.callers_classes[token]
        self._classes, self._loans, self._kept = set(), {}, {}


@functools.lru_cache(maxsize=4096)
def _global_reads(code: types.CodeType) -> frozenset[str]:
    def reads(code: types.CodeType) -> Iterator[str]:
        yield from (i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        for constant in code.co_consts:
            yield from reads(constant) if isinstance(constant, types.CodeType) else ()

    return frozenset(reads(code))
