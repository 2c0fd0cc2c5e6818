"""What all hosts have in common whose ranks are processes."""

import abc
import inspect
import pickle
import warnings
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

from pgworld.errors import UnsupportedError
from pgworld.hosts import outcomes
from pgworld.hosts.base import Host, Job, Outcome, Sink
from pgworld.hosts.shipping.lending import Lender
from pgworld.hosts.shipping.scopes import importable
from pgworld.hosts.worker.worker import Report
from pgworld.options import Options
from pgworld.trace import Trace

Order = tuple[Any, ...]
"""The name of a method of `Worker`, and its arguments."""


class RemoteHost(Host):
    def __init__(self, options: Options, namespace: dict[str, Any] | None, ranks: Iterable[int]) -> None:
        """`ranks` are those to which this process gives orders."""
        if options.faults or options.rank_world:
            raise UnsupportedError(
                f"{'faults' if options.faults else 'rank_world'} works only with host='threads'"
            )
        for name in ["strict"] * options.strict + ["schedule"] * (options.schedule is not None):
            warnings.warn(f"{name} has an effect only with host='threads'", stacklevel=5)
        self.options, self._namespace = options, namespace
        self._lenders = dict.fromkeys(ranks, self._new_lender())
        self._calls = outcomes.Calls(options)
        self._runs = self._epoch = 0
        self._connected = False

    @abc.abstractmethod
    def _exchange(
        self, orders: dict[int, Order], sink: Sink | None = None
    ) -> tuple[dict[int, bytes | BaseException], BaseException | None]:
        """Returns each rank's answer or how it was lost, and the interrupt or timeout that cut this short."""

    def _new_lender(self) -> Lender:
        return Lender(self._namespace, self._ranks_can_import, in_process=self.options.host == "torchrun")

    def _prepare(self) -> None:
        """Make every rank ready for an order."""

    def _ranks_can_import(self, module: str) -> bool:
        return importable(module)

    def _answers(self, orders: dict[int, Order], sink: Sink | None = None) -> tuple[dict[int, Any], Any]:
        answers, cause = self._exchange(orders, sink)
        opened: dict[int, Any] = {}
        for rank, answer in sorted(answers.items()):
            value, error = pickle.loads(answer) if isinstance(answer, bytes) else (None, answer)
            opened[rank] = value if error is None else error
        return opened, cause

    def _ask_each(self, orders: dict[int, Order]) -> dict[int, Any]:
        answers, cause = self._answers(orders)
        for error in (cause, *answers.values()):
            if isinstance(error, BaseException):
                raise error
        return answers

    def _ask(self, *order: Any) -> dict[int, Any]:
        return self._ask_each(dict.fromkeys(self._lenders, order))

    def _connect(self) -> None:
        if not self._connected:
            self._epoch += 1
            self._ask("connect", self._epoch, self._ask("inventory"))
            self._connected = True

    def _orders(self, *start: Any, values: dict[str, Any], code: Sequence[CodeType] = ()) -> dict[int, Order]:
        """Every rank gets every parcel, so that one lender can stand for many."""
        orders = {lender: (*start, lender.pack(values, code)) for lender in set(self._lenders.values())}
        return {rank: orders[lender] for rank, lender in self._lenders.items()}

    def _run_orders(self, job: Job) -> dict[int, Order]:
        values = {"the code": job.code} if job.function is None else _labelled(job)
        return self._orders("run", self._runs + 1, job.ranks, values=values, code=job.code)

    def run(self, job: Job) -> Outcome:
        self._prepare()
        self._connect()
        orders = self._run_orders(job)
        self._runs += 1
        self._connected = False
        answers, cause = self._answers(orders, job.sink)
        self._calls.add(self._runs, answers)
        refused = [answer.refused for answer in answers.values() if isinstance(answer, Report)]
        for lender in set(self._lenders.values()) if refused else ():
            lender.take_back(set.intersection(*refused))
        self._connected = cause is None and all(
            isinstance(answer, Report) and not (answer.broken or answer.verdict)
            for answer in answers.values()
        )
        return outcomes.conclude(self.options, job.ranks, answers, cause)

    def get(self, name: str) -> dict[int, Any]:
        self._prepare()
        code = [compile(name, "<name>", "eval")] if name.isidentifier() else []
        answers = self._ask_each(self._orders("get", name, values={}, code=code))
        label = f"the variable {name}"
        return {rank: outcomes.load(data, label) for rank, data in answers.items() if data is not None}

    def assign(self, name: str, values: dict[int, Any]) -> None:
        self._prepare()
        for value in {id(value): value for value in values.values()}.values():
            orders = self._orders("assign", name, values={f"the value for {name}": value})
            takes = {rank for rank in values if values[rank] is value}
            self._ask_each({rank: (*order, rank in takes) for rank, order in orders.items()})

    def delete(self, name: str) -> None:
        self._prepare()
        self._ask("delete", name)

    def names(self) -> set[str]:
        self._prepare()
        return set().union(*self._ask("names").values())

    def trace(self) -> Trace:
        return self._calls.trace(self._runs)

    def close(self) -> None:
        for lender in self._lenders.values():
            lender.close()


def _labelled(job: Job) -> dict[str, Any]:
    """A call's parts, under the names by which an error should call them."""
    assert job.function is not None
    try:
        parameters = inspect.signature(job.function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    labels = [names[i] if i < len(names) else f"number {i + 1}" for i in range(len(job.args))]
    positional = {f"the argument {label}": value for label, value in zip(labels, job.args)}
    named = {f"the keyword argument {name}": value for name, value in job.kwargs.items()}
    return {"the function": job.function, "its keywords": list(job.kwargs), **positional, **named}
