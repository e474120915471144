"""Short epochs, reloads, lengths, searches, and what an epoch's start sets up."""

import itertools

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging
from packaging.version import Version

from resumable import ResumableError, StateMismatchError, mix
from tests.support import data
from tests.support.data import flat
from tests.support.training import COUNTED, UNCOUNTED, Data, Model, SaveEverywhere, fit, plain, trained

pytestmark = pytest.mark.filterwarnings("ignore")
ENDLESS = {name: data.numbers(200, first=first).repeat(None) for name, first in (("a", 0), ("b", 1000))}
SHORT = {"limit_train_batches": 5, "max_epochs": 4, "reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}


def moving_weights(**options):
    return Data(lambda epoch: plain(mix(ENDLESS, {"a": 1 + epoch, "b": 1}), **options))


def test_new_weights_for_an_endless_mixture_are_a_change_like_any_other(tmp_path):
    with pytest.raises(StateMismatchError, match=r'weights is .*on_change="continue"'):
        fit(moving_weights(), **SHORT)
    events, *end = fit(moving_weights(on_change="continue"), callbacks=[saver := SaveEverywhere(tmp_path)], **SHORT)
    assert len(set(flat(trained(events)))) == 80
    for path, select in saver.saved[::3]:
        assert fit(moving_weights(on_change="continue"), checkpoint=path, **SHORT) == (select(events), *end)


@pytest.mark.parametrize(
    "other", [lambda epoch: data.generated([0] * epoch + [9]), lambda epoch: ENDLESS["ab"[epoch % 2]]]
)
def test_a_reload_may_bring_other_data_or_follow_data_that_has_ended(other):
    events = fit(Data(lambda epoch: plain(other(epoch))), **SHORT)[0]
    assert trained(events) == flat(data.ids(itertools.islice(data.loader_over(other(each)), 5)) for each in range(4))


def test_short_epochs_reach_the_rows_that_fresh_samples_would(tmp_path):
    source = data.parquet(tmp_path, [250] * 4).shuffle(seed=0, buffer_size=20)
    events = fit(Data(lambda _: plain(source, 16)), limit_train_batches=4, max_epochs=20, limit_val_batches=0)[0]
    assert len(set(flat(trained(events)))) >= 730


class Scheduled(Model):
    def configure_optimizers(self):
        self.planned = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def on_train_end(self):
        assert self.trainer.estimated_stepping_batches == self.planned


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 4}, {"limit_train_batches": 3}, {"max_steps": 9}])
def test_the_steps_of_a_parquet_stream_are_known(options, tmp_path):
    source, model = data.parquet(tmp_path, [21, 9, 14]).shuffle(seed=0, buffer_size=9), Scheduled()
    steps = fit(Data(lambda _: data.loader_over(source, lanes=3)), model, max_epochs=3, **options)[2]
    assert model.planned == steps
    assert type(model.trainer) is pl.Trainer


def test_steps_that_can_only_be_estimated_are_refused_unless_a_limit_gives_them():
    source = data.numbers(40_000).filter(lambda row: row["id"] % 5)
    with pytest.raises(ResumableError, match=r"about \d+ batches.*max_steps"):
        fit(Data(lambda _: plain(source)), Scheduled())
    for rows, options in (source, {"max_steps": 6}), (ENDLESS["a"], {"limit_train_batches": 3}):
        model = Scheduled()
        assert fit(Data(lambda _, rows=rows: plain(rows)), model, **options)[2] == model.planned == 6


def test_fractions_of_an_epoch_work_on_a_parquet_stream(tmp_path):
    datamodule = Data(lambda _: plain(data.parquet(tmp_path, [16, 16])))
    events = fit(datamodule, val_check_interval=0.5)[0]
    assert [event[2] for event in events if event[0] == "validated"] == [4, 8, 12, 16]
    assert fit(datamodule, limit_train_batches=0.25)[2] == 4


@pytest.mark.skipif(Version(pl.__version__) < Version("2.6"), reason="a time came with Lightning 2.6")
def test_a_time_between_validations_counts_on_across_a_resume(tmp_path):
    options = {"val_check_interval": "00:01:00:00"}
    events, *end = fit(callbacks=[saver := SaveEverywhere(tmp_path)], **options)
    assert len(trained(events)) == 14 and not [event for event in events if event[0] == "validated"]
    path, select = saver.saved[3]
    assert fit(checkpoint=path, **options) == (select(events), *end)
    checkpoint = torch.load(path)
    checkpoint["resumable"]["ranks"][0]["validation"]["seconds_since"] = 3600.0
    torch.save(checkpoint, path)
    assert [event[0] for event in fit(checkpoint=path, **options)[0]].count("validated") == 1


class Searched(Model):
    lr = batch_size = 4

    def training_step(self, batch, batch_idx):
        is_real = any(isinstance(each, LearningRateFinder | BatchSizeFinder) for each in self.trainer.callbacks)
        return super().training_step(batch, batch_idx) if is_real else self.loss(batch)


class LateFinder(LearningRateFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


FINDERS = {
    "rate": lambda: LearningRateFinder(num_training_steps=6, update_attr=False),
    "later rate": lambda: LateFinder(num_training_steps=6, update_attr=False),
    "longer than an epoch": lambda: LateFinder(num_training_steps=9, update_attr=False),
    "batch size": lambda: BatchSizeFinder(max_trials=2),
}


@pytest.mark.parametrize("source", [COUNTED, UNCOUNTED])
@pytest.mark.parametrize("finder", FINDERS)
def test_a_search_leaves_the_data_where_it_found_it(finder, source, tmp_path):
    datamodule, options = Data(lambda _: plain(source)), {"max_epochs": 3, "default_root_dir": tmp_path}
    expected, saver = trained(fit(datamodule, **options)[0]), SaveEverywhere(tmp_path)
    assert trained(fit(datamodule, Searched(), callbacks=[FINDERS[finder](), saver], **options)[0]) == expected
    if "later" in finder:
        path, _ = saver.saved[13]
        assert trained(fit(datamodule, Searched(), path, callbacks=[FINDERS[finder]()], **options)[0]) == expected[10:]


class Swapping(Model):
    def on_train_epoch_start(self):
        self.shaped = torch.nn.Softshrink(0.01 * (1 + self.current_epoch))
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    def loss(self, batch):
        return self.shaped(super().loss(batch))


def test_a_hook_that_makes_objects_is_called_again_and_what_it_did_is_not_done_twice(tmp_path):
    def run(checkpoint=None, more=()):
        averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)
        return fit(model=Swapping("epoch"), checkpoint=checkpoint, callbacks=[averaging, *more], max_epochs=4)

    events, *end = run(more=[saver := SaveEverywhere(tmp_path)])
    for path, select in saver.saved[3:40:10]:
        assert run(path) == (select(events), *end)
