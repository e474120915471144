"""Signals and exceptions that may reach some ranks and not others."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from resumable.interface import (
    SYNC_TIMEOUT,
    Channel,
    DataParallelGroup,
    whole_job,
)
from resumable.lightning.internals import Internals
from resumable.lightning.overrides import Overrides

WAIT_FOR_OTHERS_TO_RAISE = 5.0


class Preemption:
    """Records signals when they arrive. Between steps, the ranks share them and act together."""

    def __init__(self, lightning: Internals) -> None:
        self._lightning = lightning
        self._received: set[int] = set()
        self.job = whole_job()
        self._channel = Channel(self.job, SYNC_TIMEOUT, "trainer") if self.job.world_size > 1 else None

    def take_over_signals(self, register: Callable[[], None]) -> None:
        register()
        if threading.current_thread() is not threading.main_thread():
            return
        signal.signal(signal.SIGTERM, self._note)
        environment = self._lightning.cluster_environment
        if getattr(environment, "auto_requeue", False):
            requeue = environment.requeue_signal
            if self._lightning.handler_before_fit(requeue) in (None, signal.SIG_DFL):
                signal.signal(requeue, self._note)

    def act(self) -> None:
        received = set(self._received)
        self._received -= received
        flags = sum(1 << (signum - 1) for signum in received)
        if self._channel:
            flags = self._channel.union(flags, "the other ranks to finish their step")
        signals = {bit + 1 for bit in range(flags.bit_length()) if flags >> bit & 1}
        for signum in signals - {signal.SIGTERM}:
            self._lightning.call("requeue", signum, None)
        if signal.SIGTERM in signals:
            self._lightning.stop_for_sigterm()

    def gather(self, message: object, what: str) -> list[Any]:
        return self._channel.gather(message, what) if self._channel else [message]

    def data_group(self) -> DataParallelGroup:
        """Return the data-parallel ranks of the strategy. Tensor-parallel peers are in different groups."""
        sampler = self._lightning.trainer.distributed_sampler_kwargs
        if not sampler or sampler["num_replicas"] == self.job.world_size:
            return self.job
        data_ranks = self.gather(sampler["rank"], "the other ranks' data ranks")
        peer = data_ranks[: self.job.rank].count(sampler["rank"])
        by_data_rank: list[list[int]] = [[] for _ in range(sampler["num_replicas"])]
        for rank, data_rank in enumerate(data_ranks):
            by_data_rank[data_rank].append(rank)
        return DataParallelGroup(sampler["rank"], sampler["num_replicas"], tuple(peers[peer] for peers in by_data_rank))

    def all_have_raised(self) -> bool:
        if not self._channel:
            return True
        if self._channel.broken:
            return False
        try:
            return self._channel.all_have_come("exception", WAIT_FOR_OTHERS_TO_RAISE)
        except RuntimeError:  # the store went with rank 0
            return False

    def continue_alone(self, overrides: Overrides) -> None:
        """Switch off the collectives that end a save, since the other ranks would never join them."""
        strategy = self._lightning.trainer.strategy
        overrides.wrap(strategy, "barrier", lambda *_, **__: None)
        for name in ("broadcast", "reduce_boolean_decision"):
            overrides.wrap(strategy, name, lambda _, value, *__, **___: value)

    def _note(self, signum: int, frame: Any) -> None:
        self._received.add(signum)
        if callable(earlier := self._lightning.handler_before_fit(signum)):
            earlier(signum, frame)
