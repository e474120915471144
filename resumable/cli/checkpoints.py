"""Finding resumable's states in checkpoint files, without loading a tensor or running anything from them."""

import io
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from resumable.errors import ResumableError
from resumable.formats.reading import parse_state
from resumable.state.saved import KEY, TRAINER_FILE, State

_LEAVES = ("format_version", KEY, "checksum")


class _Inert(dict[Any, Any]):
    """Replaces every class and function that a pickle names. It only stores the items and attributes set on it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "_Inert":
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def append(self, item: Any) -> None:
        self[len(self)] = item


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("_Inert", (_Inert,), {})

    def persistent_load(self, identifier: Any) -> None:
        return None  # a tensor's storage


def find_states(path: Path) -> list[tuple[str, State]]:
    """Return each state in a checkpoint, with the keys that lead to it."""
    try:
        contents = _read_folder(path) if path.is_dir() else _read_archive(path)
    except (FileNotFoundError, PermissionError) as error:
        raise ResumableError(f"cannot open {error.filename!r}: {error.strerror}") from error
    except Exception as error:
        raise ResumableError(
            f"{str(path)!r} is truncated, or is no checkpoint of torch.save or torch.distributed.checkpoint "
            f"({type(error).__name__})"
        ) from error
    states = [(where, parse_state({**saved, "buffers": ()})) for where, saved in _search(contents)]
    if not states:
        raise ResumableError(
            f"{str(path)!r} contains no state of resumable; save the loader's state_dict(), or add the mixin"
        )
    return states


def _read_archive(file: Path | IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as data:
            return _InertUnpickler(data).load()


def _read_folder(folder: Path) -> Any:
    """Read a checkpoint folder. The transformers Trainer and Accelerate save a state in a separate file."""
    by_step = {int(path.name.rpartition("-")[2]): path for path in _trainer_checkpoints(folder)}
    if by_step and not (folder / TRAINER_FILE).exists():  # a Trainer's `output_dir`
        newest = by_step[max(by_step)]
        return {newest.name: _read_folder(newest)}
    files = [*folder.glob(TRAINER_FILE), *sorted(folder.glob("custom_checkpoint_*.pkl"))]
    if files or (folder / "trainer_state.json").exists():
        return {file.name: _read_archive(file) for file in files}
    return _read_distributed(folder)


def _trainer_checkpoints(folder: Path) -> list[Path]:
    complete = (path.parent for path in folder.glob("checkpoint-*/trainer_state.json"))
    return [path for path in complete if path.name.rpartition("-")[2].isdecimal()]


def _read_distributed(folder: Path) -> Any:
    """Read a `torch.distributed.checkpoint` folder. It flattens keys, and stores each leaf inside a larger file."""
    with (folder / ".metadata").open("rb") as file:
        stored = {index["fqn"]: info for index, info in _InertUnpickler(file).load()["storage_data"].items()}

    def leaf(name: str) -> Any:
        with (folder / Path(stored[name]["relative_path"]).name).open("rb") as file:
            file.seek(stored[name]["offset"])
            return _read_archive(io.BytesIO(file.read(stored[name]["length"])))

    prefixes = (name.removesuffix(KEY) for name in stored if name.endswith(KEY))
    contents = {
        prefix.rstrip("."): {name: leaf(prefix + name) for name in _LEAVES}
        for prefix in prefixes
        if all(prefix + name in stored for name in _LEAVES)
    }
    # Lightning's sharded strategies keep all but the tensors in this file.
    return {**contents, "meta.pt": _read_archive(folder / "meta.pt")} if (folder / "meta.pt").exists() else contents


def _search(contents: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    waiting = [("", contents)]
    seen = set()
    while waiting:
        where, value = waiting.pop()
        if not isinstance(value, dict | list | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict) and isinstance(value.get(KEY), str) and "format_version" in value:
            yield where, value
            continue
        members = list(value.items() if isinstance(value, dict) else enumerate(value))
        waiting += ((f"{where}.{key}".lstrip("."), member) for key, member in reversed(members))
