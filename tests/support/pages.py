"""The manual's pages, and the folder in which their code runs."""

import io
import os
import re
from contextlib import redirect_stdout
from pathlib import Path

from tests.support import data, llama
from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TORCHTITAN = ROOT / "docs" / "guides" / "stacks" / "torchtitan.md"
DEEPSPEED = TORCHTITAN.with_name("deepspeed.md")
HEAVY = (DEEPSPEED, TORCHTITAN)  # their code needs the packages of `make test-stacks` or `make test-torchtitan`


def blocks(page):
    """Each block of code, with the output that the page shows for it, or None."""
    pattern = r"```python\n((?:(?!```).)*)```(?:\n\n```output\n(.*?)```)?"
    return [found.groups() for found in re.finditer(pattern, page.read_text(), re.DOTALL)]


def outputs(page, folder, run=lambda work: run_ranks(1, work, join=False)):
    """What each block prints, for those whose output the page shows. `run` starts the one process."""

    def work(_):
        os.chdir(folder)
        data.write_jsonl(folder / "data", [120, 80])
        llama.model().save_pretrained("model")
        llama.tokenizer().save_pretrained("model")
        names, printed = {"__name__": "page"}, []
        for code, shown in blocks(page):
            with redirect_stdout(io.StringIO()) as output:
                exec(code, names)
            printed.append(None if shown is None else output.getvalue())
        if "Data" in names:
            assert sum(len(batch["id"]) for batch in names["Data"]().train_dataloader()) == 200
        return printed

    return run(work)[0]
