"""The base of the dataclasses that a state can contain."""

from dataclasses import replace
from typing import Any, ClassVar

TAGGED: dict[str, type["Record"]] = {}


class Record:
    """A dataclass that a state can contain. It is never modified after creation, so its text can be cached.

    A subclass states the `tag` that names it in the format, as in `class WindowCursor(Cursor, tag="w")`. The class
    may then be renamed freely. New fields go last and have a default, so that older states stay readable.
    """

    tag: ClassVar[str]
    writes_tag: ClassVar[bool]  # False where its place in the parent already says what it is
    compresses: ClassVar[bool] = False  # whether a long text is worth compressing
    text: str | None = None  # kept by the codec

    def __init_subclass__(cls, tag: str = "", writes_tag: bool = True) -> None:
        cls.tag = tag
        cls.writes_tag = writes_tag
        if tag in TAGGED and TAGGED[tag].__qualname__ != cls.__qualname__:
            raise TypeError(f"The tag {tag!r} already names {TAGGED[tag].__name__} in saved states. Choose another.")
        if tag:
            TAGGED[tag] = cls

    def replace(self: Any, **changes: Any) -> Any:
        """Return a copy with other values in some fields."""
        return replace(self, **changes)
