"""Calls of `set_weights` from a thread other than the one that fetches the batches."""

from resumable.order.recipes import Weights


class WeightRequests:
    """Queues calls until the fetching thread applies them between two steps.

    The fetching threads of two ranks are at different steps when their training loops make the same call. So each rank
    reports its `count` with every round, and a call applies once all ranks have reported it.
    """

    def __init__(self) -> None:
        self._requests: list[Weights] = []
        self.count = 0

    def add(self, weights: Weights) -> None:
        self._requests.append(weights)
        self.count += 1

    @property
    def latest(self) -> Weights | None:
        """The weights of the latest call that has not been applied."""
        return self._requests[-1] if self._requests else None

    def pop(self, agreed_count: int) -> Weights | None:
        """Return the weights to apply, now that every rank has made `agreed_count` calls."""
        due = max(0, len(self._requests) - (self.count - agreed_count))
        weights = self._requests[due - 1] if due else None
        del self._requests[:due]
        return weights

    def clear(self) -> None:
        self._requests.clear()
