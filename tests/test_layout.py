import ast
import doctest
import inspect
import pickle
from pathlib import Path

import pytest

import resumable

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "resumable"
CONFINED = {
    "datasets": "sources/huggingface/",
    "litdata": "sources/litdata/",
    "streaming": "sources/mosaic/",
    "webdataset": "sources/webdataset/",
    "accelerate": "accelerate.py",
    "transformers": ("transformers/", "cli/show.py"),
    "trl": "trl/",
    "torchtitan": "torchtitan.py",
}
# Where another library's private names may be used.
ADAPTERS = ("sources/huggingface/", "sources/litdata/", "sources/mosaic/", "accelerate.py", "transformers/", "trl/")
ADAPTERS += ("sources/webdataset/pipelines.py", "torchtitan.py", "support/torch_internals.py", "storage/stores.py")
ADAPTERS += ("lightning/internals.py", "lightning/logs.py", "lightning/metrics.py")
NAMED_TUPLE_METHODS = {"_replace", "_fields", "_field_defaults", "_asdict", "_getframe", "_exit"}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def test_each_library_is_imported_only_by_its_adapter():
    for file in PACKAGE.rglob("*.py"):
        for package, *_ in imports(file):
            assert file.relative_to(PACKAGE).as_posix().startswith(CONFINED.get(package, ""))


def test_no_module_touches_the_underscore_names_of_another():
    foreign = {}
    for file in PACKAGE.rglob("*.py"):
        nodes, name = list(ast.walk(ast.parse(file.read_text()))), file.relative_to(PACKAGE).as_posix()
        attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
        own = {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "self"}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        used = set() if name.startswith(ADAPTERS) else {node.attr for node in attributes} - own
        paths = (path for path in imports(file) if path[0] == "resumable" or not name.startswith(ADAPTERS))
        if used := used | {part for path in paths for part in path if is_private(part)}:
            foreign[name] = used
    assert foreign == {}


def test_benchmarks_do_not_import_the_tests():
    assert not [file for file in ROOT.glob("benchmarks/**/*.py") if any(path[0] == "tests" for path in imports(file))]


@pytest.mark.parametrize("name", [name for name in resumable.__all__ if not name.endswith(("Error", "Warning"))])
def test_a_public_name_documents_its_arguments_and_shows_an_example(name):
    public = getattr(resumable, name)
    text = inspect.getdoc(public)
    assert [each for each in inspect.signature(public).parameters if f"{each}:" not in text] == []
    assert doctest.DocTestParser().get_examples(text) or "```python" in text


def test_an_origin_that_release_2_pickled_still_loads():
    saved = b"cresumable.streams.rows.origins\nOrigin\n(NVa.jsonl\nI3\nNtR."
    assert pickle.loads(saved) == resumable.Origin(None, "a.jsonl", 3)
