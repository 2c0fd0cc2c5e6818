"""Native libraries take their settings from the C library's environment."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def native_variables(variables: dict[str, str]) -> Iterator[None]:
    """Set them for a while, unseen by `os.environ`, so that the caller's process is left as it was."""
    for name, value in variables.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in variables:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
