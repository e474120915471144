"""Sending the user's functions to workers that are not forked."""

import os
import pickle
import sys
from collections import ChainMap
from io import BytesIO
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle


def portable(value: Any) -> Any:
    """Wrap the result of a `__getstate__`, so that lambdas and local functions in it reach a spawned worker."""
    return _Pickled(value) if get_spawning_popen() else value


class _Pickled:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        file = BytesIO()
        _Pickler(file).dump(self._value)
        return pickle.loads, (file.getvalue(),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BytesIO) -> None:
        # With multiprocessing's own reducers, shared tensors and pipes stay shared.
        self.dispatch_table = ChainMap(ForkingPickler(BytesIO()).dispatch_table, cloudpickle.Pickler.dispatch_table)
        super().__init__(file)

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if _is_defined_by_script(value) else super().reducer_override(value)


def _is_defined_by_script(value: Any) -> bool:
    """Whether the main script defines this. A worker imports the script again, so the name is enough."""
    script = sys.modules["__main__"]
    return (
        isinstance(value, type | FunctionType)
        and os.path.isfile(getattr(script, "__file__", ""))
        and value.__module__ == "__main__"
        and getattr(script, value.__qualname__, None) is value
    )
