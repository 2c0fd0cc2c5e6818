"""Tab completion of the ranks' variables."""

from collections.abc import Callable
from typing import Any

from IPython.core.completer import Completer, SimpleCompletion, context_matcher

from pgworld.world import World


def make_matcher(
    shell: Any, running_world: Callable[[], World | None], is_for_ranks: Callable[[str], bool]
) -> Any:
    @context_matcher(identifier="pgworld.rank_variables")
    def match(context: Any) -> Any:
        world, token = running_world(), context.token
        root, dot, _ = token.partition(".")
        found: list[str] = []
        # In a plain cell, the notebook's own variable of that name is the one meant.
        if world and (is_for_ranks(context.full_text) or (root and root not in shell.user_ns)):
            if not dot:
                hidden = "__" if root.startswith("_") else "_"
                found = [
                    name for name in world.names() if name.startswith(root) and not name.startswith(hidden)
                ]
            elif root in world:
                matches = Completer(namespace={root: world[root][0]}).attr_matches(token)
                found = [
                    match for match in matches if token.endswith("_") or "._" not in match[len(token) - 1 :]
                ]
        return {"completions": [SimpleCompletion(text, type="variable") for text in found], "suppress": False}

    return match
