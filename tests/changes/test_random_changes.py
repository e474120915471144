"""Random pipelines through random changes, with a ledger of their tokens. SEEDS=500 runs more of them.

In the end each member of the outermost mixture is read out alone, so that a row that was lost on the way is missed.
"""

import os
import re
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import pytest

from resumable import Origin, StateMismatchError
from resumable.errors import OptionError
from tests.support.data import flat, resumed
from tests.support.pipelines import TOKENS_AN_ID, WITH_FILES, WITH_STAGES, Chooser, Mixture, ids_of, tokens_of

CONTINUE = {"on_change": "continue"}
# What the manual says is refused.
LIMITS = r"keeps something for each|beneath a stateful stage|differs in its rows|cannot be told|was (a|no) mixture"


def changed_source(spec, name, chooser, away):
    what = chooser.choice(["add", "remove", "remove", "stage", "own"])
    if what == "add" and spec.kind in WITH_FILES:
        file = away.pop((name, "file"), None) or chooser.file(name, spec.kind)
        return replace(spec, files=tuple(chooser.sample([*spec.files, file], len(spec.files) + 1)))
    if what == "remove" and len(spec.files) > 1:
        largest = max(spec.files, key=lambda each: len(ids_of(each)))  # it stays, as repeating one row is slow
        away[name, "file"] = file = chooser.choice([each for each in spec.files if each != largest])
        return replace(spec, files=tuple(each for each in spec.files if each != file))
    if what == "stage" and spec.kind in WITH_STAGES:
        kept = spec.after[:-1] if spec.after[-1:] == ("map",) else spec.after
        return replace(spec, after=(*kept, *chooser.sample(["map", "batched"], chooser.randint(0, 2))))
    kept = tuple(stage for stage in spec.own if stage in ("filter", "stateful"))
    return replace(spec, own=(*kept, *chooser.sample(["map", "threads"], chooser.randint(0, 1))))


def changed_mixture(mixture, path, chooser, away):
    """`away` holds the files and sources that have been taken out, and may return."""
    members, weights, name = dict(mixture.members), dict(mixture.weights), chooser.choice(list(mixture.members))
    what = chooser.choice(["weights", "weights", "source", "member", "member"])
    if what == "weights":
        others = any(weight for each, weight in weights.items() if each != name)
        weights[name] = chooser.choice([0, 1, 5]) or int(not others or bool(mixture.later))
    elif what == "source" and not path and not mixture.later:
        other = chooser.choice([each for each in "abcd" if each not in mixture.caps] or "e")
        if other not in members:
            members[other], weights[other] = away.get(other) or chooser.spec(other), 2
        elif any(weight for each, weight in weights.items() if each != other):
            away[other], _ = members.pop(other), weights.pop(other)
    else:
        change = changed_mixture if isinstance(members[name], Mixture) else changed_source
        members[name] = change(members[name], name, chooser, away)
    return replace(mixture, members=members, weights=weights)


def changed(recipe, chooser, away):
    what = chooser.choice(["lanes", "data", "data", "data", "packing", "exclude", "grow"])
    if what == "lanes":
        return replace(recipe, lanes=chooser.randint(1, 6))
    if what == "packing":
        packs = recipe.packing in ("split", "fit")
        return replace(
            recipe, packing=chooser.choice(["split", "fit", *([] if packs else [None, "sort", "length", "bucket"])])
        )
    if what == "exclude":
        return replace(recipe, exclude=(*recipe.exclude, *some_origins(recipe.top, None, chooser)))
    if isinstance(recipe.top, Mixture):
        return replace(recipe, top=changed_mixture(recipe.top, "", chooser, away))
    if what == "grow" and not recipe.exclude:
        return replace(recipe, top=Mixture({"a": recipe.top, "b": chooser.spec("b")}, {"a": 1, "b": 1}))
    return replace(recipe, top=changed_source(recipe.top, "a", chooser, away))


def some_origins(node, source, chooser):
    if isinstance(node, Mixture):
        name = chooser.choice(list(node.members))
        return some_origins(node.members[name], name if source is None else f"{source}/{name}", chooser)
    if node.kind not in WITH_FILES or node.kind == "generator" or node.one_stream:
        return []
    name = Path(chooser.choice(node.files)).name
    return [Origin(source, name, row) for row in range(0, len(ids_of(name)), chooser.choice([2, 3, 7]))]


def alone(mixture, name):
    weights = {each: int(each == name) for each in mixture.weights}
    return replace(mixture, weights=weights, later=None)


def consumed(loader, batches, steps, top, chooser):
    """Train on up to `steps` batches. Buffers and epochs are a few steps long, so some calls fall on their ends."""
    for _ in range(steps):
        if not batches.has_next():
            return
        yield next(batches)
        loader.ack()
        if isinstance(top, Mixture) and chooser.random() < 0.3:
            with suppress(OptionError):  # beneath a stateful stage
                loader.set_weights({name: weight and chooser.randint(1, 5) for name, weight in top.weights.items()})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SEEDS", 40))))
def test_no_token_is_lost_or_repeated(seed, tmp_path):
    chooser, away, given, limits = Chooser(seed, tmp_path), {}, Counter(), Counter()
    recipe = wanted = chooser.recipe()
    state = None

    def start(wanted):
        """Removing a file that is open is refused, and then accepted by name."""
        try:
            loader = wanted.loader(dataset=CONTINUE, auto_ack=False)
            loader.set_epoch(seed % 3)
            return loader, iter(resumed(loader, state) if state else loader)
        except StateMismatchError as error:
            if "A removed file was open" not in str(error):
                raise
        loader = resumed(wanted.loader(dataset={**CONTINUE, "verify": False}, auto_ack=False), state)
        return loader, iter(loader)

    def go_on(wanted, steps, steers=False):
        """Returns False if the change is one of those that are refused."""
        nonlocal recipe, state
        try:
            loader, batches = start(wanted)
        except StateMismatchError as error:
            assert re.search(LIMITS, str(error))
            return False
        recipe, excluded = wanted, {ids_of(origin.shard)[origin.row] for origin in wanted.exclude}
        for number, limit in wanted.top.limits().items():
            limits[number] = max(limits[number], limit)
        tokens = flat(consumed(loader, batches, steps, wanted.top if steers else None, chooser))
        assert not excluded & {token // TOKENS_AN_ID for token in tokens}
        given.update(tokens)
        waiting = [next(batches) for _ in range(chooser.randint(0, 2)) if batches.has_next()]
        state = loader.state_dict()
        # From the change on, a state resumes exactly, also under "refuse".
        assert list(islice(resumed(wanted.loader(), state), 6)) == list(islice(chain(waiting, batches), 6))
        return True

    def is_whole(ids):
        excluded = {ids_of(origin.shard)[origin.row] for origin in recipe.exclude}
        return all(given[token] for token in tokens_of(set(ids) - excluded))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(7):
            go_on(wanted, chooser.choice([0, 0, 1, 1, 2, 5, 12]), steers=True)
            wanted = changed(recipe, chooser, away)
        last = recipe
        ends = [replace(last, top=alone(last.top, name)) for name in getattr(last.top, "members", ())]
        for end in ends or [last]:
            if not go_on(end, 20_000):
                go_on(recipe, 20_000)
            assert recipe.top.is_over(is_whole)
    messages = [str(each.message) for each in caught]
    assert not [message for message in messages if "other rows" in message]
    allowed = sum(int(found[1]) for each in messages if (found := re.search(r"up to (\d+) rows come twice", each)))
    assert (
        len({token // TOKENS_AN_ID for token, count in given.items() if count > limits[token // TOKENS_AN_ID]})
        <= allowed
    )
