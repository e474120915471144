"""One identity for a file. It comes from the first answer of its store, and every later one is held to it."""

from dataclasses import dataclass

from resumable.errors import replaced


@dataclass
class Identity:
    size: int | None = None
    version: str | None = None

    def hold(self, url: str, size: int | None, version: str | None) -> None:
        """None is what an answer leaves open."""
        self.size = size if self.size is None else self.size
        self.version = self.version or version
        if size not in (None, self.size) or version not in (None, self.version):
            raise replaced(url)
