"""From format 3 to format 4, which only adds fields that have a default."""

from resumable.state.codec import Buffers


def migrate(lines: list[str], buffers: list[Buffers]) -> tuple[list[str], list[Buffers]]:
    return lines, buffers
