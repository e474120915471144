"""The tables of docs/reference/trainer-options.md, which class every field of a stack's configuration."""

import dataclasses
import re

from tests.support.pages import ROOT


def table_of(heading):
    text = (ROOT / "docs" / "reference" / "trainer-options.md").read_text()
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    table = {"Honoured": [], "Refused": [], "Irrelevant": []}
    for kind, names in re.findall(r"^\| (Honoured|Refused|Irrelevant) \|([^|]*)\|", section, re.M):
        table[kind] += re.findall(r"`(\w+)`", names)
    return table


def assert_classed(heading, config, base=None):
    classed = [name for names in table_of(heading).values() for name in names]
    inherited = {field.name for field in dataclasses.fields(base)} if base else set()
    fields = {field.name for field in dataclasses.fields(config) if field.init} - inherited
    assert len(set(classed)) == len(classed)
    assert sorted(fields - set(classed)) == [], f"Class these under {heading} in trainer-options.md"
