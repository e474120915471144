"""The mixin that adds a `ResumeCallback` to a datamodule's Trainer."""

from typing import Any

from resumable.lightning.callback import ResumeCallback


class ResumableDataModuleMixin:
    """Add it to a LightningDataModule's bases, and `trainer.fit(ckpt_path=...)` resumes on the next batch.

    It adds a `ResumeCallback` when a Trainer attaches itself. It overrides no hook, so the datamodule's own
    `setup`, `state_dict` and `load_state_dict` need not call `super()`. It takes no arguments.

    Examples:
        ```python
        class Data(ResumableDataModuleMixin, LightningDataModule):
            def train_dataloader(self):
                return DataLoader(dataset, batch_size=32, shuffle=True)
        ```
    """

    @property
    def trainer(self) -> Any:
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        vars(self)["trainer"] = trainer
        if trainer is not None and not any(isinstance(callback, ResumeCallback) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, ResumeCallback())
