"""The manual against the code."""

import inspect
import re

import pytest
from helpers import ROOT

import paritylab
from paritylab._diagnose.patterns import Pattern
from paritylab._launch.settings import Settings
from paritylab._notebook.magics import ParityMagics

RESULT = paritylab.load(ROOT / "tests/fixtures/result-v2.parity")


def entries(heading):
    """The first column of the tables under that heading: each name, with its signature if it has one."""
    section = (ROOT / "docs/api.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"`(\w+)(\(.*?\))?`", " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))))


def signature(function):
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([each for each in plain if each.name != "self"]))


@pytest.mark.parametrize(
    ("heading", "owner"),
    [
        ("`paritylab`", paritylab),
        ("`paritylab.engines`", paritylab.engines),
        ("`paritylab.examples`", paritylab.examples),
        ("Result", RESULT),
        ("Run", paritylab.Run),
    ],
    ids=["paritylab", "engines", "examples", "Result", "Run"],
)
def test_the_api_page_has_every_public_name_with_its_signature(heading, owner):
    public = getattr(owner, "__all__", None) or [name for name in dir(owner) if not name.startswith("_")]
    assert sorted(entries(heading)) == sorted(public)
    for name, given in entries(heading).items():
        if given:  # a closing **options may stand for the rest
            start = re.sub(r"\*\*\w+\)$", "", given)
            assert signature(getattr(owner, name)).startswith(start), name


def test_every_setting_and_magic_is_listed():
    assert sorted(["steps", *entries("Settings")]) == sorted(vars(Settings()))
    listed = re.findall(r"`%+(parity_\w+)", (ROOT / "docs/lab.md").read_text())
    assert set(listed) == {name for kind in ParityMagics.magics.values() for name in kind}


def test_every_signature_has_a_meaning_a_cause_and_a_remedy():
    section = (ROOT / "docs/verdicts.md").read_text().partition("## Signatures")[2].partition("\n#")[0]
    explained = re.findall(r"(?m)^\| `(.+?)`(?: \| [^|]+){3} \|$", section)
    assert sorted(explained) == sorted([*(pattern.value for pattern in Pattern), "beyond tolerance"])


def test_every_link_leads_to_a_file_and_a_heading():
    anchors = lambda page: {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }
    pages = [
        page for pattern in ("*.md", "docs/*.md", "paritylab/*/*.md", "tests/*/*.md") for page in ROOT.glob(pattern)
    ]
    broken = [
        (page.name, file, anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text())
        for target in [page.parent / file if file else page]
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert len(pages) > 20 and not broken
