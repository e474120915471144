"""The private methods and attributes that `internals` uses, as paths from the Trainer."""

EVALUATION_LOOPS = {
    "fit_validation": "fit_loop.epoch_loop.val_loop",
    "validation": "validate_loop",
    "test": "test_loop",
    "predict": "predict_loop",
}
# By the name that `Internals.wrap` takes: the owner's path from the Trainer, and the attribute.
METHODS = {
    "run": ("fit_loop", "run"),
    "set_up_data": ("fit_loop", "setup_data"),
    "start_epoch": ("fit_loop", "on_advance_start"),
    "end_epoch": ("fit_loop", "on_advance_end"),
    "reset_batches": ("fit_loop.epoch_loop", "reset"),
    "after_batch": ("fit_loop.epoch_loop", "on_advance_end"),
    "step_schedulers": ("fit_loop.epoch_loop", "update_lr_schedulers"),
    "should_validate": ("fit_loop.epoch_loop", "_should_check_val_fx"),
    "register_signals": ("_signal_connector", "register_signal_handlers"),
    "requeue": ("_signal_connector", "_slurm_sigusr_handler_fn"),
    "train_loaders": ("fit_loop._data_source", "dataloader"),
    "restore": ("_checkpoint_connector", "_restore_modules_and_callbacks"),
    "dump_checkpoint": ("_checkpoint_connector", "dump_checkpoint"),
    "end_logged_batch": ("_logger_connector", "on_batch_end"),
    "log_step": ("_logger_connector", "update_train_step_metrics"),
    "log_row": ("_logger_connector", "log_metrics"),
    "log_epoch": ("_logger_connector", "update_train_epoch_metrics"),
    **{f"{name}_loaders": (f"{loop}._data_source", "dataloader") for name, loop in EVALUATION_LOOPS.items()},
    **{f"{name}_reset": (loop, "reset") for name, loop in EVALUATION_LOOPS.items()},
    **{f"{name}_step": (loop, "_evaluation_step") for name, loop in EVALUATION_LOOPS.items()},
    "predict_step": ("predict_loop", "_predict_step"),
}
STAGES = ("ready", "started", "processed", "completed")
COUNTERS = [
    f"{progress}.{scope}.{stage}"
    for progress in ("epoch_progress", "epoch_loop.batch_progress")
    for scope in ("total", "current")
    for stage in STAGES
]
ATTRIBUTES = [
    *(f"{owner}.{name}" for owner, name in METHODS.values()),
    *(f"fit_loop.{counter}" for counter in COUNTERS),
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._data_fetcher",
    "fit_loop._last_train_dl_reload_epoch",
    "fit_loop._restarting",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._should_accumulate",
    "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.max_batches",
    "_accelerator_connector.cluster_environment",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
    "fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader",
    "_data_connector._prepare_dataloader",
    "_data_connector._requires_distributed_sampler",
    "_logger_connector._callback_metrics",
    "_logger_connector._current_fx",
    "_logger_connector._first_loop_iter",
    "_signal_connector._original_handlers",
    "_signal_connector.received_sigterm",
]
