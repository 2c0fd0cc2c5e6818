"""Reads the `world` marker: which worlds a test runs in, and what they are called."""

import itertools
from dataclasses import dataclass
from typing import Any

import pytest

from pgworld.errors import UsageError
from pgworld.options import DEFAULT_SIZE, Options, read_host
from pgworld.pytest_plugin.flags import default_timeout

HELP = (
    "world(size=4, **options): run the test on every rank of a fresh pgworld.World. "
    "A list of sizes, backends, hosts, devices, seeds or schedules makes a test of each."
)
SCHEDULE = pytest.StashKey[int]()
_PARAMETER = "_world"
_SETTINGS = pytest.StashKey[dict[str, Any]]()
_ParameterSet: Any = type(pytest.param())
_LABELS = {
    "world_size": "{}ranks",
    **dict.fromkeys(("backend", "host", "device"), "{}"),
    **{name: name + "={}" for name in ("seed", "schedule", "strict")},
}
"""The options that may be lists, and their part in a test's id."""


@dataclass(frozen=True)
class Variant:
    """One choice from each of a marker's lists."""

    id: str
    options: dict[str, Any]
    marks: tuple[Any, ...]

    def __repr__(self) -> str:
        return self.id


def find_marker(item: pytest.Item) -> pytest.Mark | None:
    """The closest one. Among a node's own, a `pytest.param`'s or a subclass's comes last, and wins."""
    for node in reversed(item.listchain()):
        for mark in reversed(node.own_markers):
            if mark.name == "world":
                return mark
    return None


def variants(item: pytest.Item) -> list[Variant]:
    """Empty unless there is a list. A bad marker is left for `settings` to report, on that test alone."""
    marker = find_marker(item)
    try:
        given = _given(marker, item.config) if marker else {}
    except UsageError:
        return []
    lists = {name: given[name] for name in _LABELS if _is_list(given.get(name))}
    found = []
    for choices in itertools.product(*lists.values()) if lists else ():
        sets = [c if isinstance(c, _ParameterSet) and c.values else pytest.param(c) for c in choices]
        options = {name: chosen.values[0] for name, chosen in zip(lists, sets)}
        labels = [str(chosen.id or _label(name, options[name])) for name, chosen in zip(lists, sets)]
        found.append(Variant("-".join(labels), options, tuple(m for chosen in sets for m in chosen.marks)))
    return found


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if found := variants(metafunc.definition):
        metafunc.fixturenames.append(_PARAMETER)
        metafunc.parametrize(_PARAMETER, [pytest.param(each, id=each.id, marks=each.marks) for each in found])


def settings(item: pytest.Item) -> dict[str, Any] | None:
    """The keywords for the test's `World`, or None if it has no marker. Raises `UsageError`."""
    if _SETTINGS not in item.stash:
        if (marker := find_marker(item)) is None:
            return None
        item.stash[_SETTINGS] = _read(item, marker)
    found = item.stash[_SETTINGS]
    return found | {"schedule": item.stash[SCHEDULE]} if SCHEDULE in item.stash else found


def checked_options(item: pytest.Item) -> Options:
    try:
        return Options.parse(**settings(item) or {})
    except UsageError as error:
        raise pytest.fail.Exception(f"bad @pytest.mark.world: {error}", pytrace=False) from None


def on_threads(options: dict[str, Any]) -> bool:
    return read_host(options.get("host")) == "threads"


def _read(item: pytest.Item, marker: pytest.Mark) -> dict[str, Any]:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    variant = parameters.get(_PARAMETER)
    options = _given(marker, item.config)
    for name in _LABELS:
        if _is_list(values := options.get(name)):
            if variant is None or name not in variant.options:
                raise UsageError(
                    f"{name}={values!r} must be one value here. Put lists in a marker on the function, "
                    "class or module, where they are seen when tests are collected."
                )
            options[name] = variant.options[name]
    size = options.setdefault("world_size", parameters.get("world_size", DEFAULT_SIZE))
    if parameters.get("world_size", size) != size:
        raise UsageError(
            f"it says {size!r} ranks, but world_size is parametrized. Leave the marker's size out."
        )
    if "schedule" not in options and on_threads(options):
        options["schedule"] = item.config.option.world_schedule
    return {"timeout": default_timeout(item.config)} | options


def _given(marker: pytest.Mark, config: pytest.Config) -> dict[str, Any]:
    """The marker's arguments over those of the command line."""
    options = dict(marker.kwargs)
    sizes = [*marker.args, *(options.pop(name) for name in ("size", "world_size") if name in options)]
    if len(sizes) > 1:
        raise UsageError(
            f"it takes one size, not {', '.join(map(repr, sizes))}. Put several sizes in a list, and give "
            "options by name: world([2, 4], backend='gloo')."
        )
    if sizes:
        options["world_size"] = sizes[0]
    for name, names in (("backend", config.option.world_backend), ("host", config.option.world_host)):
        if names and options.get(name) is None:
            options[name] = names if len(names) > 1 else names[0]
    for name in _LABELS:
        if _is_list(options.get(name)) and not options[name]:
            raise UsageError(f"the list for {name} is empty, so the test would never run")
    return options


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range)


def _label(name: str, value: Any) -> str:
    if name == "world_size" and value == 1:
        return "1rank"
    plain = value is None or isinstance(value, str | int | float)
    return _LABELS[name].format(value if plain else getattr(value, "__name__", type(value).__name__))
