import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "resumable"
# Each may import itself and those before it.
LAYERS = """errors arguments failures order distributed notices streams sources state progress wrapped engine dataset
loader __init__ lightning comparing testing checkpoints __main__""".split()  # noqa: SIM905
CONFINED = {"datasets": "sources/huggingface/", "litdata": "sources/litdata", "streaming": "sources/mosaic"}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", sorted({path.stem for path in PACKAGE.iterdir()} - {"py", "__pycache__"}))
def test_imports_point_one_way(layer):
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert files
    for file in files:
        for package, *inside in imports(file):
            if package == "resumable":
                assert LAYERS.index(inside[0]) <= LAYERS.index(layer), f"{file} imports {inside[0]}"
            assert file.relative_to(PACKAGE).as_posix().startswith(CONFINED.get(package, ""))
            assert not (layer == "order" and package == "torch")
