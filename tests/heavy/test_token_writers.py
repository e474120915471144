"""`open_documents` on the files of Megatron's and datatrove's own writers."""

import importlib.util
import sys
import types

import numpy as np
import pytest
import torch

from resumable import ResumableDataset, open_documents, pack
from tests.support.data import assert_resumes_at_every_step, loader_over
from tests.support.ranks import run_ranks
from tests.support.servers import flaky_http

DOCUMENTS = [[60_000 + number] * (1 + number % 9) for number in range(50)]


def by_datatrove(folder, size):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    file = TokenizedFile(str(folder), "a.ds", token_size=size)
    for document in DOCUMENTS:
        file.write(document, None)
    file.close()
    return "a.ds"


def by_megatron(folder, size):
    # The package's own `__init__` would import its GPU code.
    core = sys.modules["megatron.core"] = types.ModuleType("megatron.core")
    core.__path__ = [f"{importlib.util.find_spec('megatron').submodule_search_locations[0]}/core"]
    importlib.import_module("megatron.core.parallel_state")  # first, as there
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(folder / "a.bin"), dtype={2: np.uint16, 4: np.int32}[size])
    for document in DOCUMENTS:
        for sentence in filter(None, (document[:2], document[2:])):
            builder.add_item(torch.tensor(sentence))
        builder.end_document()
    builder.finalize(str(folder / "a.idx"))
    return "a.bin"


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("write", [by_datatrove, by_megatron])
def test_it_gives_the_documents_that_were_written(write, size, tmp_path):
    (name,) = run_ranks(1, lambda _: write(tmp_path, size), join=False)
    with flaky_http(tmp_path) as server:
        for place in (tmp_path / name, f"{server.url}/{name}"):
            assert [row["input_ids"].tolist() for row in ResumableDataset(open_documents(place))] == DOCUMENTS
    assert_resumes_at_every_step(lambda: loader_over(pack(open_documents(tmp_path / name, shuffle=True), 16), lanes=2))
