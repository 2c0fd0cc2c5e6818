"""The text that the demo learns from."""

import re
from pathlib import Path

from pgworld.errors import UsageError

LEAST_CHARACTERS = 200
MOST_CHARACTERS = 2_000_000


def load_text(path: str | Path | None = None) -> str:
    """Up to `MOST_CHARACTERS` of a UTF-8 file, or by default of Python's language reference."""
    if path is None:
        from pydoc_data.topics import topics

        # Indentation and the rules of tables and titles would be most of what a small model learns.
        prose = re.sub(r"[-=*+|]{3,}", "", "\n".join(dict.fromkeys(topics.values())))
        return re.sub(r"(?m)^ +| +(?= )", "", prose)
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it with that encoding") from None
    if len(text) < LEAST_CHARACTERS:
        raise UsageError(
            f"{path} is too short: it has {len(text)} characters, and the demo needs {LEAST_CHARACTERS}"
        )
    return text
