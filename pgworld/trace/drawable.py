"""Lets a result display itself. Pictures are built on traces, so they are imported only when asked for."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pgworld.pictures import Picture


class Drawable:
    def _picture(self) -> "Picture":
        from pgworld.pictures import draw

        return draw(self)

    def __repr__(self) -> str:
        return self._picture().text

    def _repr_html_(self) -> Any:
        return self._picture().html
