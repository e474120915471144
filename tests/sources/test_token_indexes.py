"""What the files beside the tokens say is honoured or refused."""

from itertools import pairwise

import pytest

from resumable import ResumableDataset, ResumableError, open_documents, open_tokens, pack
from tests.support.data import assert_resumes_at_every_step, flat, loader_over
from tests.support.token_files import write_datatrove, write_megatron

SEQUENCES = [[10 * number + place for place in range(1 + number % 3)] for number in range(1, 7)]


def column(source, name="input_ids"):
    return [row[name].tolist() for row in ResumableDataset(source)]


@pytest.mark.parametrize("bounds", [[], [0], [0, 2], [0, 2, 6]])
def test_sequences_after_the_last_document_are_documents_too(bounds, tmp_path):
    source = open_documents(write_megatron(tmp_path / "a.bin", SEQUENCES, bounds))
    listed = [flat(SEQUENCES[start:stop]) for start, stop in pairwise(bounds)]
    assert column(source) == listed + SEQUENCES[max(bounds, default=0) :]
    assert_resumes_at_every_step(lambda: loader_over(source, 1, lanes=2))


def test_other_modes_than_text_are_refused(tmp_path):
    assert column(open_documents(write_megatron(tmp_path / "a.bin", SEQUENCES, modes=[0] * 6))) == SEQUENCES
    path = write_megatron(tmp_path / "b.bin", SEQUENCES, modes=[0, 0, 1, 0, 0, 0])
    for source in (open_documents(path), pack(open_tokens(path, 2), 4)):
        with pytest.raises(ResumableError, match="another mode than text"):
            column(source)


def test_the_type_of_forks_is_read_and_an_unknown_one_is_named(tmp_path):
    assert column(open_documents(write_megatron(tmp_path / "a.bin", [[3_000_000_000]], dtype="<u4", code=9))) == [
        [3_000_000_000]
    ]
    with pytest.raises(ResumableError, match="unknown type 77"):
        open_documents(write_megatron(tmp_path / "b.bin", SEQUENCES, code=77))


def test_a_loss_mask_becomes_labels(tmp_path):
    tokens = flat(SEQUENCES)
    masked = write_datatrove(tmp_path / "a.ds", SEQUENCES, [token % 10 > 0 for token in tokens])
    plain = write_datatrove(tmp_path / "b.ds", SEQUENCES, mask=[])
    labels = [token if token % 10 else -100 for token in tokens] + tokens
    for source in (open_documents([masked, plain]), open_tokens([masked, plain], 4)):
        assert (flat(column(source)), flat(column(source, "labels"))) == (tokens * 2, labels)
        assert_resumes_at_every_step(lambda source=source: loader_over(pack(source, 4), 2))
    assert list(next(iter(ResumableDataset(open_documents(plain))))) == ["input_ids"]
    with pytest.raises(ResumableError, match="2 values for 12 tokens"):
        open_documents(write_datatrove(tmp_path / "c.ds", SEQUENCES, [1, 1]))
