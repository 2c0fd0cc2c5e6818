"""`rank_fixture`. The pytest plug-in gives it its meaning."""

from collections.abc import Callable
from typing import Any

from pgworld.errors import UsageError


def rank_fixture(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Like `pytest.fixture`, but the function runs on every rank of a marked test, as does its teardown."""
    import pytest

    if (scope := options.get("scope", "function")) != "function":
        raise UsageError(
            f"a rank_fixture cannot have scope={scope!r}, because every test has a world of its own. "
            "Do the slow part in an ordinary fixture of that scope, and ask for it here."
        )
    if function is None:
        return lambda function: rank_fixture(function, **options)
    if not callable(function):
        raise UsageError(f"rank_fixture takes a function, and pytest.fixture's keywords, not {function!r}")
    vars(function)["_pgworld_on_ranks"] = True
    return pytest.fixture(function, **options)


def is_rank_fixture(function: Callable[..., Any]) -> bool:
    return getattr(function, "_pgworld_on_ranks", False) is True
