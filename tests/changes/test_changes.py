import logging
from collections import Counter
from itertools import islice

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from resumable import Origin, ResumableDataset, StateMismatchError, mix, open_tokens, pack
from resumable.__main__ import main
from resumable.transforms.pipeline import spec_of
from tests.support import data, golden
from tests.support.data import advanced, flat, ids, loader_over, resumed, steps
from tests.support.ranks import run_ranks
from tests.support.training import Data, fit, trained

CONTINUE = {"on_change": "continue"}
pytestmark = pytest.mark.filterwarnings("ignore::resumable.ResumableWarning")


def shuffled(source, buffer=30):
    return source.shuffle(seed=0, buffer_size=buffer)


def begun(loader, count=10):
    """The rows of the next so many steps, and the state after them."""
    return flat(ids(islice(loader, count))), loader.state_dict()


def going_on(source, state, **options):
    return resumed(loader_over(source, dataset=CONTINUE, **options), state)


def test_the_refusal_names_the_other_choices_and_a_restart_warns_once():
    _, state = begun(loader_over(data.numbers(90)))
    other = data.numbers(50, first=500)
    with pytest.raises(StateMismatchError, match=r'on_change="continue".*"restart"'):
        resumed(loader_over(other), state)
    with pytest.warns(UserWarning, match="restarts") as caught:
        assert ids(resumed(loader_over(other, dataset={"on_change": "restart"}), state)) == ids(loader_over(other))
    assert len(caught) == 1
    assert flat(ids(resumed(loader_over(data.numbers(90), dataset={"on_change": "restart"}), state)))[0] == 40
    with pytest.raises(StateMismatchError, match="damaged"):
        resumed(loader_over(other, dataset={"on_change": "restart"}), {**state, "checksum": 0})


SOURCES = {
    "parquet": lambda folder: shuffled(data.parquet(folder, [700, 500])),
    "jsonl": lambda folder: shuffled(data.jsonl(folder, [1200])),
    "jsonl in chunks": lambda folder: shuffled(data.stream("json", data.write_jsonl(folder, [1200]), chunksize=2000)),
    "unshuffled": lambda folder: data.parquet(folder, [1200]),
    "generator": lambda folder: shuffled(data.generated([600, 600])),
    "table": lambda folder: shuffled(data.numbers(1200, 3)),
    "list": lambda folder: data.shard_rows([1200])[0],
}


@pytest.mark.parametrize("name", SOURCES)
def test_more_lanes_share_what_is_left_though_every_shard_is_open(name, tmp_path):
    source = SOURCES[name](tmp_path)
    given, state = begun(loader_over(source, lanes=1))
    loader = going_on(source, state, lanes=4)
    rest = [(batch["id"].tolist(), loader.progress()) for batch in loader]
    assert sorted(given + flat(rows for rows, _ in rest)) == list(range(1200))
    assert all(200 < lane["rows"] < 400 for lane in rest[-1][1]["lanes"])
    assert (rest[-1][1]["rows"], rest[0][1]["step"]) == (1200, 11)
    assert sorted(flat(ids(loader))) == list(range(1200))


def test_a_change_is_the_same_on_any_ranks_and_workers(tmp_path):
    source = shuffled(data.parquet(tmp_path, [200, 30, 170]))
    _, state = begun(loader_over(source, lanes=3))
    alone = ids(going_on(source, state, lanes=4))

    def work(_):
        loader = going_on(source, state, lanes=4, num_workers=2, last_step="uneven")
        return ids(islice(loader, 1)), loader.state_dict(), ids(loader)

    firsts, states, rests = zip(*run_ranks(2, work), strict=True)
    assert sorted(flat(firsts) + flat(rests)) == sorted(alone)
    assert steps(firsts) == [sorted(alone[:2])]
    assert states[0] == states[1]
    assert ids(resumed(loader_over(source), states[0])) == alone[2:]


def test_new_weights_hold_from_the_next_row_and_a_dropped_source_returns_where_it_was():
    web, code, new = (shuffled(data.numbers(900, first=first)) for first in (0, 1000, 2000))
    given, state = begun(loader_over(mix({"web": web, "code": code}, {"web": 9, "code": 1})), 50)
    rows, state = begun(going_on(mix({"web": web, "code": code}), state))
    assert [row // 1000 for row in rows] == [1, 0] * 20
    given += rows
    rows, state = begun(going_on(mix({"web": web, "new": new}), state))
    assert [row // 1000 for row in rows] == [2, 0] * 20
    loader = going_on(mix({"code": code}), state)
    given += rows + flat(ids(loader))
    assert len(given) == len(set(given))
    assert set(range(1000, 1900)) <= set(given)


def test_files_are_matched_by_name_wherever_they_sort(tmp_path):
    first, *middle, last = data.write_jsonl(tmp_path / "data" / "en", [50] * 5)
    others = data.write_jsonl(tmp_path / "data" / "de", [50] * 4, first=1000)
    given, state = begun(loader_over(shuffled(data.stream("json", middle))))
    rest = flat(ids(going_on(shuffled(data.stream("json", [*others, first, *middle[::-1], last])), state)))
    assert sorted(given + rest) == [*range(250), *range(1000, 1200)]


def test_removing_an_open_file_is_refused_and_costs_at_most_a_window_if_unverified(tmp_path):
    files = data.write_parquet(tmp_path, [100] * 4)
    given, state = begun(loader_over(shuffled(data.stream("parquet", files))), 12)
    options = {"on_change": "continue", "exclude": [Origin(None, files[1].name)]}
    rest = flat(ids(resumed(loader_over(shuffled(data.stream("parquet", files)), dataset=options), state)))
    assert sorted(given + rest) == sorted({*range(100), *range(200, 400), *given})
    files[1].unlink()
    source = shuffled(data.stream("parquet", [files[0], *files[2:]]))
    with pytest.raises(StateMismatchError, match=r"up to 18 rows come twice.*exclude=.*verify=False"):
        iter(going_on(source, state))
    with pytest.warns(UserWarning, match="up to 18 rows come twice"):
        loader = loader_over(source, dataset={"on_change": "continue", "verify": False})
        counts = Counter(given + flat(ids(resumed(loader, state))))
    assert set(counts) == {*range(100), *range(200, 400), *given}
    assert 0 < counts.total() - len(counts) <= 18


def test_a_removed_file_that_was_not_open_costs_nothing(tmp_path):
    files = data.write_parquet(tmp_path, [100] * 4)
    given, state = begun(loader_over(data.stream("parquet", files)))
    assert given + flat(ids(going_on(data.stream("parquet", files[:3]), state))) == list(range(300))


def test_token_files_can_be_added_and_removed(tmp_path):
    for number in range(4):
        torch.arange(400 * number, 400 * number + 400).numpy().tofile(tmp_path / f"{number}.bin")

    def make(names):
        source = open_tokens([tmp_path / f"{name}.bin" for name in names], 2, dtype="int64", shuffle=True)
        return loader_over(source, 10, CONTINUE, lanes=2)

    loader, given = make("123"), []
    for names, count in (("0123", 9), ("013", 9), ("013", None)):
        given += flat(batch["input_ids"][:, 0].tolist() for batch in islice(loader, count))
        loader = resumed(make(names), loader.state_dict())
    assert len(given) == len(set(given))
    assert {*range(0, 800, 2), *range(1200, 1600, 2)} <= set(given)
    assert {row // 400 for row in given[90:180]} == {0, 1, 2, 3}
    assert {row // 400 for row in given[180:]} == {0, 1, 3}


def marked(source):
    return source.map(lambda batch: {"new": [1] * len(batch["id"])}, batched=True, batch_size=9)


@pytest.mark.parametrize("buffer", [0, 30])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda s: s, marked),
        (lambda s: s.map(lambda row: row), marked),
        (lambda s: s.map(lambda batch: batch, batched=True, batch_size=50), marked),
        (lambda s: s.filter(lambda row: row["id"] % 2), lambda s: marked(s.filter(lambda row: row["id"] % 2))),
        (lambda s: s.filter(lambda row: row["id"] % 2), lambda s: marked(s.filter(lambda row: row["id"] % 3))),
    ],
)
def test_stages_after_the_shuffle_apply_from_the_next_row(before, after, buffer, tmp_path):
    source = data.parquet(tmp_path, [150, 150])
    source = shuffled(source, buffer) if buffer else source
    order, kept = flat(ids(loader_over(source))), set(flat(ids(loader_over(after(source)))))
    given, state = begun(loader_over(before(source)), 7)
    rest = flat(going_on(after(source), state, collate_fn=list))
    assert all(row["new"] for row in rest)
    if before(source) is not source and buffer:
        order = flat(ids(loader_over(source.map(lambda row: row))))  # stages above a shuffle key its order
    assert sorted(row["id"] for row in rest) == sorted(kept & set(order[order.index(given[-1]) + 1 :]))


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda s: shuffled(s, 31), "shuffle_buffer is 30 in the state and 31 here"),
        (lambda s: s.shuffle(seed=1, buffer_size=30), "seed is 0"),
        (lambda s: shuffled(s.filter(bool)), "before its shuffle"),
        (lambda s: mix({"a": shuffled(s), "b": shuffled(s)}), "not exactly one of its members"),
        (lambda s: shuffled(data.numbers(200)), "differs in its rows"),
    ],
)
def test_anything_else_is_refused(other, named, tmp_path):
    source = data.parquet(tmp_path, [100, 100])
    with pytest.raises(StateMismatchError, match=named):
        going_on(other(source), begun(loader_over(shuffled(source)))[1])


@pytest.mark.parametrize("name", ["jsonl", "parquet"])
def test_a_state_of_format_1_takes_files_and_stages_at_the_end_and_other_lanes(name, tmp_path):
    files = [tmp_path / file.name for file in sorted(golden.FILES.glob(f"{name}/*"))]
    getattr(data, f"write_{name}")(tmp_path, [*golden.SIZES, 40])
    for file in files:
        file.write_bytes((golden.FILES / name / file.name).read_bytes())
    state = torch.load(golden.VERSION_1 / f"{name}.pt")
    rest = flat(ids(resumed(golden.LOADERS[name](), state)))
    source = golden.shuffled(data.stream(name.rstrip("l"), sorted(tmp_path.iterdir()))).map(lambda row: row)
    assert sorted(flat(ids(going_on(source, state, lanes=5)))) == sorted([*rest, *range(247, 287)])
    with pytest.raises(StateMismatchError, match="only at the end"):
        going_on(golden.shuffled(data.stream(name.rstrip("l"), files[1:])), state)


def test_a_mixture_of_format_1_takes_other_weights_and_sources():
    state = torch.load(golden.VERSION_1 / "mix.pt")
    left = {row for row in flat(ids(resumed(golden.LOADERS["mix"](), state))) if row < 500}
    given, state = begun(going_on(mix({"code": spec_of(golden.mixture()).members["code"]}, until="all"), state), 1)
    rows = flat(ids(going_on(mix(spec_of(golden.mixture()).members, {"web": 9, "code": 1}, "all"), state, lanes=1)))
    assert min(given) >= 500
    assert sorted([row for row in rows if row < 500][: len(left)]) == sorted(left)


@pytest.mark.slow
def test_fifty_changes_pile_nothing_up(tmp_path, capsys, caplog):
    calls = []
    web = shuffled(data.parquet(tmp_path, [3000] * 6).map(lambda row: calls.append(1) or row), 200)
    code = shuffled(data.numbers(9000, first=100_000), 200)

    def make(number):
        mixture = mix({"web": web, "code": code}, {"web": 1 + number % 3, "code": 1})
        return loader_over(pack(mixture, 8, column="tokens"), 6, CONTINUE, lanes=2 + number % 2)

    state, costs = make(0).state_dict(), []
    for number in range(51):
        with caplog.at_level(logging.INFO):
            caplog.clear()
            state = advanced(resumed(make(number), state), 6).state_dict()
        assert len(caplog.messages) == 1
        calls.clear()
        advanced(resumed(make(number), state), 1)
        costs.append((len(calls), len(state["resumable"]) - 80 * number))
    assert all(
        max(late) < 2 * max(early)
        for early, late in zip(zip(*costs[1:9], strict=True), zip(*costs[-9:], strict=True), strict=True)
    )
    torch.save(state, tmp_path / "state.pt")
    main(["inspect", str(tmp_path / "state.pt")])
    lines = [line for line in capsys.readouterr().out.splitlines() if "changed at" in line]
    assert len(lines) == 50
    assert "step 6: lanes 2 -> 3; weights 'code' 0.5, 'web' 0.5 -> 'code' 0.333, 'web' 0.667" in lines[0]


def test_a_dataset_of_one_lane_continues_without_our_loader(tmp_path):
    files = data.write_jsonl(tmp_path, [100] * 3)
    dataset = ResumableDataset(shuffled(data.stream("json", files[1:])))
    given = [row["id"] for row in islice(dataset, 70)]
    grown = ResumableDataset(shuffled(data.stream("json", files)), **CONTINUE)
    grown.load_state_dict(dataset.state_dict())
    assert sorted(given + [row["id"] for row in grown]) == list(range(300))


@pytest.mark.parametrize("on_change", ["continue", "restart"])
def test_a_trainer_keeps_its_optimizer_and_counters(on_change, tmp_path):
    def datamodule(count, **options):
        source = shuffled(data.stream("json", files[:count]), 8)
        return Data(lambda _: loader_over(source, dataset=options))

    files = data.write_jsonl(tmp_path, [20] * 3)
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=4)
    before = fit(datamodule(2), callbacks=[saver], max_steps=4)[0]
    after = fit(datamodule(3, on_change=on_change), checkpoint=saver.best_model_path, max_epochs=1)[0]
    assert after[0][:5] == ("train", 0, 4, 4, pytest.approx(0.1 * 0.9**4))
    assert sorted(flat(trained(before) * (on_change == "continue") + trained(after))) == list(range(60))
