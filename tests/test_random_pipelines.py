"""Random pipelines, against the unwrapped source and the uninterrupted run. SEEDS=500 runs more of them."""

import os
from collections import Counter

import pytest

from tests.support.data import flat, resumed
from tests.support.pipelines import TOKENS_AN_ID, Chooser, ids_of, tokens_in, tokens_of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 40))))
def test_an_epoch_gives_the_sources_rows_and_resumes_anywhere(seed, tmp_path):
    chooser = Chooser(seed, tmp_path)
    pipeline = chooser.pipeline()
    dataset = {"snapshot": chooser.choice(["positions", "positions", "rows"])}
    loader = pipeline.loader(dataset=dataset)
    batches, states = [], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
        origins = {ids_of(origin.shard) for row in loader.origins() for origin in row if "-" in origin.shard}
        if all(spec.kind != "generator" for spec in pipeline.specs.values()):
            assert all(any(token // TOKENS_AN_ID in ids for ids in origins) for token in batch)

    given, whole = Counter(flat(batches)), []
    for spec in pipeline.specs.values():
        own = Counter(tokens_of(spec.ids()) * spec.repeat)
        if spec.kind != "custom" and all(map(ids_of, spec.files)):  # `datasets` fails on some empty files
            assert own == Counter(tokens_in(spec.build(shuffled=False)))
        found = Counter({token: given.pop(token, 0) for token in own})
        assert pipeline.until == "all" or found <= own
        whole.append(found >= own)
    assert not given
    assert all(whole) if pipeline.until == "all" else any(whole)

    for cut in {*chooser.sample(range(len(batches)), min(4, len(batches))), len(batches) - 1}:
        assert list(resumed(pipeline.loader(dataset=dataset), states[cut])) == batches[cut + 1 :], f"cut at {cut}"
