"""Finds the user's function that builds a loader, and formats the errors that it raises."""

import importlib
import importlib.util
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType

from torch.utils.data import DataLoader

from resumable.errors import OptionError, ResumableError
from resumable.interface import ResumableDataLoader, as_resumable, can_take_over
from resumable.support.text import without_secrets


class LoaderFunction:
    """`file.py:function` or `module:function`. Nothing is imported until a loader is made."""

    def __init__(self, name: str) -> None:
        self._place, _, self._function = name.rpartition(":")
        if not self._place or not self._function.isidentifier():
            raise OptionError(f"Name the recipe as file.py:function or module:function, not as {name!r}.")
        if self._place.endswith(".py") and not os.path.isfile(self._place):
            raise OptionError(f"There is no file {self._place!r}.")
        self._module: ModuleType | None = None
        self._file = os.path.abspath(self._place)

    def loader(self) -> ResumableDataLoader:
        """Build a new loader with `auto_ack=True`."""
        module = self._module = self._module or self._import()
        self._file = module.__file__ or self._file
        if not callable(function := getattr(module, self._function, None)):
            raise OptionError(f"{self._place} has no function {self._function!r}.")
        made = function()
        made = made if isinstance(made, DataLoader) else getattr(made, "loader", made)  # a trainer's loader wraps one
        if not can_take_over(made):
            raise OptionError(
                f"{self._function} returned a {type(made).__name__}. It must return a DataLoader, as in "
                "ResumableDataLoader(dataset, batch_size=8)."
            )
        loader = as_resumable(made)
        loader.auto_ack = True
        return loader

    def describe(self, error: BaseException) -> str:
        """Format an error with its notes, and with the last line of the recipe that it passed through."""
        text = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, ResumableError):
            text = text.partition(": ")[2]
        # The traceback of a worker's error is only text.
        whole = "".join(traceback.format_exception(error))
        lines = re.findall(rf'File "{re.escape(self._file)}", line (\d+), in', whole)
        return without_secrets(f"{os.path.basename(self._file)}, line {lines[-1]}: {text}" if lines else text)

    def _import(self) -> ModuleType:
        """Import the recipe. As under `python file.py` and `python -m module`, it can import its neighbors."""
        if not self._place.endswith(".py"):
            sys.path.insert(0, os.getcwd())
            return importlib.import_module(self._place)
        path = Path(self._file)
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)  # so that pickle finds its classes
        spec.loader.exec_module(module)
        return module
