"""How the course's exercises check themselves."""

import functools
from collections.abc import Callable
from typing import Any

UNSOLVED, SOLVED = "not solved yet", "correct"


def exercise(check: Callable[[Any], object]) -> Callable[[Any], None]:
    """Make `check(answer)` print a verdict. A wrong answer fails as usual, with its traceback.

    An answer that is `...`, or that raises `NotImplementedError`, is not solved yet.
    """

    @functools.wraps(check)
    def judge(answer: Any) -> None:
        if answer is ...:
            print(UNSOLVED)
            return
        try:
            check(answer)
        except NotImplementedError as error:
            if error.args:  # torch raises it too, with a reason that the learner needs to see.
                raise
            print(UNSOLVED)
        else:
            print(SOLVED)

    return judge
