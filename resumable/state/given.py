"""Which of a stream's next rows have been trained on already."""

from typing import NamedTuple

import numpy as np


class Given(NamedTuple):
    """A set of rows, numbered from some cursor on.

    `Given(2, b"\\x40", ((2, 5),))` says that rows 0, 1 and 3 were fully read, and row 2 up to its fifth token.
    """

    leading: int = 0  # the number of leading rows that are fully consumed
    bits: bytes = b""  # and those of the following rows whose bit is set
    partly: tuple[tuple[int, int], ...] = ()  # a row's number, and how many of its tokens
    last: int = 0  # the `row_mark` of the last of these rows, by which a resume notices a shift; 0 is unknown


def given_from(whole: np.ndarray, partly: dict[int, int], last: int = 0) -> Given:
    """Build a `Given` from a mask of fully consumed rows and the token counts of partly consumed ones."""
    leading = len(whole) if whole.all() else int(whole.argmin())
    bits = np.packbits(whole[leading:]).tobytes().rstrip(b"\0")
    return marked(Given(leading, bits, tuple(sorted(partly.items()))), last)


def marked(given: Given, last: int) -> Given:
    """Add the mark of the last consumed row, unless the set is empty."""
    return given if given == Given() else given._replace(last=last)


def flags(given: Given) -> np.ndarray:
    """Return a mask of the fully consumed rows, up to the last row that was consumed at all."""
    if not given.bits and not given.partly:  # as for each source of a large mixture, at a resume
        return np.ones(given.leading, bool)
    bits = np.unpackbits(np.frombuffer(given.bits, np.uint8)).astype(bool)
    whole = np.concatenate([np.ones(given.leading, bool), np.trim_zeros(bits, "b")])
    return np.pad(whole, (0, max([0, *(row + 1 - len(whole) for row, _ in given.partly)])))


def divide(given: Given, rows: int) -> tuple[Given, Given]:
    """Split the set into its first `rows` rows and the rows after them."""
    whole = flags(given)
    first = given_from(whole[:rows], {row: tokens for row, tokens in given.partly if row < rows})
    then = given_from(whole[rows:], {row - rows: tokens for row, tokens in given.partly if row >= rows}, given.last)
    return marked(first, given.last if then == Given() else 0), then


def combine(first: Given, then: Given) -> Given:
    """Return the union of two sets. `then` numbers only the rows that `first` leaves.

    In both sets, the tokens of a partly consumed row are counted from that row's start.
    """
    before = flags(first)
    after = flags(then)
    whole = np.pad(before, (0, len(after)))
    left = np.flatnonzero(~whole)
    whole[left[: len(after)][after]] = True
    partly = {**dict(first.partly), **{int(left[row]): tokens for row, tokens in then.partly}}
    ends_later = len(after) and left[len(after) - 1] >= len(before)
    last = then.last if ends_later else first.last
    return given_from(whole, {row: tokens for row, tokens in partly.items() if not whole[row]}, last)
