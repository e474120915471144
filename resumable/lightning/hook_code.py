"""What the code of an `on_train_epoch_start` refers to, and a digest that changes when the code is edited."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from resumable.lightning.attributes import Path, Slot, comparable

_LIBRARIES = ("lightning", "pytorch_lightning", "torch")  # an upgrade of these is no edit of the script


class HookCode(NamedTuple):
    """Describes a hook, including the methods of its owner and the functions of its file that it calls."""

    names: frozenset[str]  # the attributes and string constants
    text: tuple[Any, ...]  # the source, and the plain global and enclosing variables

    @classmethod
    def of(cls, owner: Any) -> "HookCode":
        names: set[str] = set()
        text: list[Any] = []
        functions = [_function_of(owner.on_train_epoch_start)]
        for function in functions:
            if not function:
                continue
            own_names = sorted(set(_names_in(function.__code__)))
            names.update(own_names)
            variables = {name: function.__globals__.get(name) for name in own_names}
            variables |= inspect.getclosurevars(function).nonlocals
            called = [_function_of(inspect.getattr_static(owner, name, None)) for name in own_names]
            called += [value for value in variables.values() if _is_neighbor(value, function)]
            functions += [other for other in dict.fromkeys(called) if other not in functions]
            if function.__module__.partition(".")[0] not in _LIBRARIES:
                values = [(name, comparable(value)) for name, value in variables.items() if value is not None]
                text += [_source_of(function), [value for value in values if value[1] is not None]]
        return cls(frozenset(names), tuple(text))


def overrides_epoch_start(owner: Any) -> bool:
    hook = getattr(owner.on_train_epoch_start, "__qualname__", "")
    return hook not in ("Callback.on_train_epoch_start", "ModelHooks.on_train_epoch_start")


def named_settings(slots: Mapping[Path, Slot], names: frozenset[str]) -> list[tuple[str, str | None]]:
    """Return the plain attributes that a hook's code names. If it names members of one, only those members count."""
    partly_named = {path[:-1] for path in slots if path[-1] in names}

    def is_read(path: Path) -> bool:
        inner = (path[depth] in names or path[:depth] not in partly_named for depth in range(2, len(path)))
        return (path[1] in names or str(path[1]).lstrip("_") in names) and all(inner) and path not in partly_named

    return [(repr(path), comparable(slot.get())) for path, slot in slots.items() if is_read(path)]


def _function_of(member: Any) -> FunctionType | None:
    function = inspect.unwrap(getattr(member, "__func__", member)) if inspect.isroutine(member) else None
    return function if isinstance(function, FunctionType) else None


def _is_neighbor(value: Any, function: FunctionType) -> bool:
    return isinstance(value, FunctionType) and value.__module__ == function.__module__


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _source_of(function: FunctionType) -> str:
    """Return the function's source without comments and formatting."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda within a longer statement
        constants = [comparable(constant) for constant in function.__code__.co_consts]
        return repr((function.__code__.co_names, constants))
