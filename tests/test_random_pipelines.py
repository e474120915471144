"""Random pipelines, against the unwrapped source and the uninterrupted run. SEEDS=500 runs more of them."""

import os
from collections import Counter
from itertools import islice

import pytest

from tests.support.data import flat, resumed
from tests.support.pipelines import TOKENS_AN_ID, WITH_STAGES, Chooser, ids_of, tokens_in, tokens_of

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error:.*other rows")]


SEEDS = range(int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 40)))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in SEEDS])
def test_an_epoch_gives_the_sources_rows_and_resumes_anywhere(seed, tmp_path):
    chooser = Chooser(seed, tmp_path)
    recipe = chooser.recipe()
    specs, dataset = recipe.top.specs(), {"snapshot": chooser.choice(["positions", "positions", "rows"])}
    names_files = "stateful" not in str(recipe) and not any(
        spec.one_stream or spec.kind in ("generator", "list", "litdata") for spec in specs
    )
    loader = recipe.loader(dataset=dataset)
    loader.set_epoch(seed % 3)
    batches, states = [], []
    for batch in islice(loader, 3000):
        batches.append(batch)
        states.append(loader.state_dict())
        if names_files:
            origins = {ids_of(origin.shard) for row in loader.origins() for origin in row}
            assert all(any(token // TOKENS_AN_ID in ids for ids in origins) for token in batch)

    for spec in specs:
        if spec.kind in WITH_STAGES and all(map(ids_of, spec.files)):  # `datasets` fails on some empty files
            assert Counter(tokens_of(spec.unwrapped_ids()) * spec.repeat) == Counter(
                tokens_in(spec.unwrapped(shuffled=False))
            )
    given, limits = Counter(flat(batches)), recipe.top.limits()
    assert all(count <= limits[token // TOKENS_AN_ID] for token, count in given.items())
    assert len(batches) == 3000 or recipe.top.is_over(lambda ids: all(given[token] for token in tokens_of(ids)))

    for cut in {*chooser.sample(range(len(batches)), min(4, len(batches))), len(batches) - 1} - {-1}:
        following = batches[cut + 1 : cut + 300]
        again = islice(resumed(recipe.loader(dataset=dataset), states[cut]), min(299, 2999 - cut))
        assert list(again) == following, f"cut at {cut}"
