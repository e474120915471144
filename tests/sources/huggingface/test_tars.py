"""Members that are not simply a run of bytes."""

import io
import tarfile

import pytest

from resumable import ResumableDataset
from tests.support import data


def write(path, last, headers=None):
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for number in range(11):
            contents = last if number == 10 else b"text"
            member = tarfile.TarInfo(f"{number}.txt")
            member.size, member.pax_headers = len(contents), (headers or {}) if number == 10 else {}
            tar.addfile(member, io.BytesIO(contents))


def test_a_sparse_member_gets_its_holes(tmp_path):
    write(tmp_path / "0.tar", b"abcd", {"GNU.sparse.size": "7", "GNU.sparse.map": "0,2,5,2"})
    source = data.stream("webdataset", [tmp_path / "0.tar"])
    rows = list(ResumableDataset(source))
    assert rows == list(source)
    assert rows[-1]["txt"] == "ab\0\0\0cd"


def test_a_member_that_is_cut_off_is_an_error(tmp_path):
    write(path := tmp_path / "0.tar", "é".encode() * 25_000)
    source = data.stream("webdataset", [path])
    path.write_bytes(path.read_bytes()[:30_001])  # inside a character, so that decoding the rest would fail
    with pytest.raises(tarfile.ReadError, match="unexpected end of data"):
        list(ResumableDataset(source))
