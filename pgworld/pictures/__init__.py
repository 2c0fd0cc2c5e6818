"""Static pictures of shards, communication and memory."""

from pgworld.pictures.choosing import draw
from pgworld.pictures.picture import Picture
from pgworld.pictures.showing import show

__all__ = ["Picture", "draw", "show"]
