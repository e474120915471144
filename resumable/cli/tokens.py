"""A row's tokens as text: its documents, and which of their tokens have labels."""

from itertools import groupby, pairwise
from typing import Any, TypedDict

from resumable.streams.packing.packers import IGNORED_LABEL


class Span(TypedDict):
    """Neighbouring tokens that all have a label, or all have none."""

    text: str
    tokens: int
    has_labels: bool | None  # None if the row has no `labels`


def documents_in(row: dict[str, Any], tokenizer: Any) -> list[list[Span]]:
    """Split a row of plain data into documents. One begins where `position_ids` is 0, so padding counts as one."""
    tokens = row.get("input_ids")
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        return []
    labels, positions = (_for_each_token(row.get(name), len(tokens)) for name in ("labels", "position_ids"))
    if has_own_labels(row):
        labels = [None] * len(tokens)
    starts = [place for place, position in enumerate(positions) if position == 0 or not place]
    has_labels = [None if label is None else label != IGNORED_LABEL for label in labels]
    documents = []
    for start, stop in pairwise([*starts, len(tokens)]):
        spans = []
        for flag, places in groupby(range(start, stop), has_labels.__getitem__):
            span_tokens = [tokens[place] for place in places]
            text = tokenizer.decode([token for token in span_tokens if token >= 0])
            spans.append(Span(text=text, tokens=len(span_tokens), has_labels=flag))
        documents.append(spans)
    return documents


def has_own_labels(row: dict[str, Any]) -> bool:
    """Whether `labels` is another text than the input, as for an encoder-decoder model."""
    tokens = row.get("input_ids")
    labels = row.get("labels")
    if not isinstance(tokens, list) or not isinstance(labels, list) or not all(type(label) is int for label in labels):
        return False
    pairs = zip(tokens, labels, strict=False)
    is_shifted = all(label in (token, IGNORED_LABEL) for token, label in zip(tokens[1:], labels, strict=False))
    is_same = len(tokens) == len(labels) and (
        is_shifted or all(label in (token, IGNORED_LABEL) for token, label in pairs)
    )
    return "decoder_input_ids" in row or not is_same


def _for_each_token(values: Any, tokens: int) -> list[Any]:
    return values if isinstance(values, list) and len(values) == tokens else [None] * tokens
