"""MkDocs hooks that bring the files outside this folder into the site, so that the pages' links work in both places."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
OUTSIDE = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")


def on_files(files, config):
    for name in OUTSIDE:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    for path in sorted(ROOT.glob("examples/*.py")):
        page = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    return files


def on_page_markdown(markdown, page, **_):
    folder = posixpath.dirname(page.file.src_uri)
    in_repository = folder if page.file.src_uri in OUTSIDE else posixpath.join("docs", folder)

    def on_site(link):
        target = posixpath.normpath(posixpath.join(in_repository, link[0])).removeprefix("docs/")
        return posixpath.relpath(re.sub(r"\.py$", ".md", target), folder or ".")

    return re.sub(r"(?<=\]\()[\w./-]+\.(?:md|py|png|svg)(?=[#)])", on_site, markdown)
