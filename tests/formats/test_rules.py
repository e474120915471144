"""Each order rule is needed by a released state. If a test fails here, fix the code and not the files."""

from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from resumable import ResumableDataset, ResumableError, sources
from resumable.formats.rules import BY_VERSION, Rules
from tests.support import data
from tests.support.ranks import run_ranks
from tests.support.rule_goldens import GOLDENS, holds

pytestmark = pytest.mark.filterwarnings("ignore")

MARKS = {
    "samples_across_shards": pytest.mark.xdist_group("mosaic"),
    "follows_exhaustion_policy": pytest.mark.skipif(version("litdata") == "0.2.76", reason="it has no policies"),
    "prepares_each_source": pytest.mark.skipif(not find_spec("trl"), reason="TRL is not installed"),
}


@pytest.mark.parametrize("rule", [pytest.param(rule, marks=MARKS.get(rule, ())) for rule in Rules._fields[1:]])
def test_a_golden_holds_and_fails_once_its_rule_is_flipped(rule, tmp_path):
    def work(_):
        assert holds(rule, tmp_path)
        released = BY_VERSION[GOLDENS[rule].version]
        BY_VERSION[released.version] = released._replace(**{rule: True})
        with suppress(ResumableError):
            assert not holds(rule, tmp_path)

    run_ranks(1, work, join=False)


def test_an_old_state_keeps_its_exclusions_in_a_shard_that_was_renamed(tmp_path):
    assert holds("excludes_by_name_with_credentials", tmp_path)


def test_a_fresh_run_compiles_its_pipeline_once(monkeypatch):
    compiled = []
    adapt = sources.adapt
    monkeypatch.setattr(sources, "adapt", lambda *arguments: compiled.append(1) or adapt(*arguments))
    source = data.numbers(40).shuffle(seed=0, buffer_size=9).skip(4)
    loader = data.loader_over(source, num_workers=1)
    list(data.resumed(loader, data.advanced(loader, 2).state_dict()))
    assert len(compiled) == 1
    assert len(list(ResumableDataset(source))) == 36
    assert len(compiled) == 2
