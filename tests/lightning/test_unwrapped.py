"""An ordinary train DataLoader under the mixin, with stock Lightning as the oracle."""

import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableDataLoader, ResumableDataset
from tests.support import torch_programs as programs
from tests.support.data import flat
from tests.support.ranks import run_ranks
from tests.support.training import COUNTED, Data, Model, SaveEverywhere, ddp, fit, plain, trained

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [{"id": number} for number in range(22)]


class Stock(pl.LightningDataModule):
    def __init__(self, train):
        super().__init__()
        self.train = train

    train_dataloader = Data.train_dataloader


class OnlySetsArguments(DataLoader):
    def __init__(self, dataset, **options):
        super().__init__(dataset, **{"batch_size": 4, **options})


class Reversing(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


LOADERS = {
    "in order": lambda: DataLoader(ROWS, 4),
    "shuffle": lambda: DataLoader(programs.Augmenting(22), 4, shuffle=True, drop_last=True),
    "subclass": lambda: OnlySetsArguments(ROWS, shuffle=True),
    "resumable": lambda: ResumableDataLoader(ROWS, 4, shuffle=True),
    "set_epoch": lambda: DataLoader(ROWS, 4, sampler=programs.ByEpoch(22)),
    "some rows": lambda: DataLoader(ROWS, 4, sampler=RandomSampler(ROWS, num_samples=9)),
    "batch sampler": lambda: DataLoader(ROWS, batch_sampler=Reversing(SequentialSampler(ROWS), 4, False)),
    "class": lambda: DataLoader(programs.Sharding(24), 4),
    "stateful class": lambda: DataLoader(programs.Stateful(24), 4),
}
RANDOM_ON_ONE_RANK = {"shuffle", "subclass", "resumable", "some rows"}


def seeded_fit(datamodule, ranks=1, **options):
    pl.seed_everything(3, verbose=False)
    return fit(datamodule, **{"limit_val_batches": 0, **(ddp(ranks) if ranks > 1 else {}), **options})


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LOADERS)
def test_it_trains_as_in_stock_and_resumes(name, ranks, tmp_path):
    def work(_):
        saver = SaveEverywhere(tmp_path)
        events, *end = seeded_fit(Data(lambda _: LOADERS[name]()), ranks, callbacks=[saver])
        stock = seeded_fit(Stock(lambda _: LOADERS[name.replace("resumable", "subclass")]()), ranks)[0]
        assert [event[:5] for event in events] == [event[:5] for event in stock]
        assert list(map(len, trained(events))) == list(map(len, trained(stock)))
        assert events == stock or (ranks == 1 and name in RANDOM_ON_ONE_RANK)
        for path, select in saver.saved:
            assert seeded_fit(Data(lambda _: LOADERS[name]()), ranks, checkpoint=path) == (select(events), *end), path

    run_ranks(ranks, work, join=ranks > 1)


@pytest.mark.parametrize("name", ["shuffle", "set_epoch"])
def test_a_divided_sampler_resumes_on_other_ranks(name, tmp_path):
    datamodule = Data(lambda _: DataLoader(ROWS, 1, **programs.SAMPLERS[name](ROWS)))

    def first_job(_):
        return trained(seeded_fit(datamodule, 2, max_steps=5, callbacks=[ModelCheckpoint(tmp_path, "saved")])[0])

    first = flat(flat(run_ranks(2, first_job)))
    rest = trained(seeded_fit(datamodule, max_epochs=1, checkpoint=tmp_path / "saved.ckpt")[0])
    assert sorted(first + flat(rest)) == list(range(22))


def test_without_use_distributed_sampler_each_rank_reads_its_own_loader():
    def work(_):
        return flat(trained(seeded_fit(Data(lambda _: DataLoader(ROWS, 4)), 2, use_distributed_sampler=False)[0]))

    assert run_ranks(2, work) == [[*range(22)] * 2] * 2


def test_short_epochs_of_a_class_start_at_its_beginning_as_in_stock():
    runs = [seeded_fit(kind(lambda _: LOADERS["class"]()), limit_train_batches=2) for kind in (Data, Stock)]
    assert runs[0] == runs[1]


def test_the_dataset_may_change_between_epochs(tmp_path):
    seeded_fit(Data(lambda _: DataLoader(ROWS, 4)), max_epochs=1, callbacks=[ModelCheckpoint(tmp_path, "saved")])
    events = seeded_fit(Data(lambda _: DataLoader(ROWS[:8], 4)), checkpoint=tmp_path / "saved.ckpt")[0]
    assert flat(trained(events)) == list(range(8))


def test_a_wrapped_table_is_shuffled_by_the_scripts_seed_unless_it_says_otherwise():
    def order(seed=1, **options):
        pl.seed_everything(seed, verbose=False)
        return flat(trained(fit(Data(lambda _: plain(ROWS, **options)), limit_val_batches=0)[0]))

    usual = order()
    assert sorted(usual[:22]) == sorted(usual[22:]) == list(range(22)) != usual[:22] != usual[22:]
    assert order() == usual != order(seed=2)
    assert order(shuffle_buffer=0) == [*range(22)] * 2


def test_a_returned_loader_stays_the_trainers():
    loader = ResumableDataLoader(ResumableDataset(ROWS), 4)
    fit(Data(lambda _: loader), max_steps=2)
    assert loader.progress()["rows"] == 8


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_stock_checkpoint_from_mid_epoch_resumes_as_in_stock_with_one_warning(kind, tmp_path):
    def make(_):
        return kind(ROWS, 4)

    seeded_fit(Stock(make), max_steps=2, callbacks=[ModelCheckpoint(tmp_path, "stock", every_n_train_steps=2)])
    expected = seeded_fit(Stock(make), checkpoint=tmp_path / "stock.ckpt")
    saver = SaveEverywhere(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        events, *end = seeded_fit(Data(make), checkpoint=tmp_path / "stock.ckpt", callbacks=[saver])
    assert (events, *end) == expected
    assert [warning.category.__name__ for warning in caught].count("ResumableWarning") == 1
    path, select = saver.saved[-5]
    assert "resumable" in torch.load(path)
    assert seeded_fit(Data(make), checkpoint=path) == (select(events), *end)


def test_a_plain_loader_beside_a_wrapped_one_resumes(tmp_path):
    both = Data(lambda _: {"wrapped": plain(COUNTED), "plain": DataLoader(ROWS, 4, shuffle=True)})
    events, *end = seeded_fit(both, callbacks=[saver := SaveEverywhere(tmp_path)])
    for path, select in saver.saved[::2]:
        assert seeded_fit(both, checkpoint=path) == (select(events), *end)


def test_an_unwrapped_validation_loader_is_left_alone():
    class Validated(Data):
        def val_dataloader(self):
            return validation

    validation = DataLoader(ROWS, 4)
    fit(Validated(), model := Model())
    assert model.trainer.val_dataloaders is validation


def test_litdatas_own_loader(tmp_path):
    litdata = pytest.importorskip("litdata")
    cache = litdata.streaming.Cache(str(tmp_path / "chunks"), chunk_size=5)
    for number, row in enumerate(ROWS):
        cache[number] = row
    cache.done()
    cache.merge()
    datamodule = Data(
        lambda _: litdata.StreamingDataLoader(
            litdata.StreamingDataset(str(tmp_path / "chunks"), shuffle=True), batch_size=4
        )
    )
    events, *end = seeded_fit(datamodule, callbacks=[saver := SaveEverywhere(tmp_path)])
    assert sorted(flat(trained(events))) == sorted([*range(22)] * 2)
    path, select = saver.saved[3]
    assert seeded_fit(datamodule, checkpoint=path) == (select(events), *end)
