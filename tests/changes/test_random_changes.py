"""Random pipelines through random changes, with a ledger of their tokens. SEEDS=500 runs more of them."""

import os
import re
import warnings
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest

from tests.support.data import flat, resumed
from tests.support.pipelines import TOKENS_AN_ID, Chooser, tokens_of

CONTINUE = {"on_change": "continue"}


def changed(pipeline, chooser, away):
    """`away` holds the files and sources that have been taken out, and may return."""
    specs, weights = dict(pipeline.specs), pipeline.weights and dict(pipeline.weights)
    name = chooser.choice(list(specs))
    spec, what = specs[name], chooser.choice(["lanes", "lanes", "weights", "source", "add", "remove", "stage"])
    if what == "lanes":
        return replace(pipeline, lanes=chooser.randint(1, 6))
    if what == "weights" and weights:
        weights[name] = chooser.choice([0, 1, 5]) or int(sum(map(bool, weights.values())) < 2)
    elif what == "source" and weights:
        other = chooser.choice("abcd")
        if other not in specs:
            specs[other], weights[other] = away.pop(other, None) or chooser.spec(other), 2
        elif any(weight for each, weight in weights.items() if each != other):
            away[other], _ = specs.pop(other), weights.pop(other)
    elif what == "add":
        file = away.pop((name, "file"), None) or chooser.file(name, spec.kind)
        specs[name] = replace(spec, files=tuple(chooser.sample([*spec.files, file], len(spec.files) + 1)))
    elif what == "remove" and len(spec.files) > 1:
        away[name, "file"] = file = chooser.choice(spec.files)
        specs[name] = replace(spec, files=tuple(each for each in spec.files if each != file))
    elif what == "stage" and spec.kind != "custom":
        kept = spec.after[:-1] if spec.after[-1:] == ("map",) else spec.after
        specs[name] = replace(spec, after=(*kept, *chooser.sample(["map", "batched"], chooser.randint(0, 2))))
    return replace(pipeline, specs=specs, weights=weights)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 50))))
def test_no_token_is_lost_or_repeated(seed, tmp_path):
    chooser, away, given, passes = Chooser(seed, tmp_path), {}, [], Counter()
    pipeline, state = chooser.pipeline(), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(6):
            loader = pipeline.loader(dataset=CONTINUE)
            batches = iter(resumed(loader, state) if state else loader)
            passes |= Counter({number: spec.repeat for spec in pipeline.specs.values() for number in spec.ids()})
            for _ in range(chooser.choice([0, 1, 2, 5, 12])):
                given += next(batches) if batches.has_next() else []
            state, final = loader.state_dict(), pipeline
            # From the change on, a state resumes exactly, also under "refuse".
            assert list(islice(resumed(pipeline.loader(), state), 6)) == list(islice(batches, 6))
            pipeline = changed(pipeline, chooser, away)
        given += flat(resumed(final.loader(), state))
    messages = [str(each.message) for each in caught]
    assert not [message for message in messages if "other rows" in message]
    allowed = sum(
        int(found[1]) for message in messages if (found := re.search(r"up to (\d+) rows come twice", message))
    )

    counts = Counter(given)
    twice = {token // TOKENS_AN_ID for token, count in counts.items() if count > passes[token // TOKENS_AN_ID]}
    assert final.until == "all" or len(twice) <= allowed
    whole = [all(counts[token] for token in tokens_of(spec.ids())) for spec in final.read().values()]
    assert all(whole) if final.until == "all" else any(whole)
