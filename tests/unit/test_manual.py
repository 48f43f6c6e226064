"""The manual against the code."""

import inspect
import re

import pytest
from helpers import ROOT

import paritylab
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
