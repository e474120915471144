import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    sys.stdout.flush()
