"""Fixtures that run on every rank, and assertions for code that runs in a rank.

Importing this package imports neither torch nor pytest.
"""

from pgworld.testing.collectives import Collective, assert_collectives
from pgworld.testing.fixtures import rank_fixture
from pgworld.testing.reference import assert_matches_reference

__all__ = ["Collective", "assert_collectives", "assert_matches_reference", "rank_fixture"]
