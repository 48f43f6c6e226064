"""Every decision is made in `_judge`, under a name, and every reason for "inconclusive" is in use and documented."""

import ast
import re
import string

from helpers import ROOT

from paritylab._judge import Reason, policy

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "paritylab").rglob("*.py")}


def nodes(kind, *folders):
    chosen = (path for path in SOURCES if any(path.is_relative_to(ROOT / "paritylab" / each) for each in folders))
    return [(path, node) for path in chosen for node in ast.walk(SOURCES[path]) if isinstance(node, kind)]


def test_each_reason_is_given_somewhere_with_all_the_fields_of_its_sentence():
    used = set()
    for path, call in nodes(ast.Call, "."):
        if isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) == "Reason":
            used.add(reason := Reason[call.func.attr])
            fields = {name for _, name, _, _ in string.Formatter().parse(reason.sentence) if name}
            given = {keyword.arg for keyword in call.keywords}
            assert given - {None} <= fields if None in given else given == fields, (path, call.lineno)
    assert used == set(Reason) and len(used) == len(Reason.__members__)


def test_the_manual_lists_each_reason_code():
    section = (ROOT / "docs/inconclusive.md").read_text()
    listed = {code for row in re.findall(r"(?m)^\| (`.*?) \|", section) for code in re.findall(r"`(\w+)`", row)}
    assert listed == {reason.name.lower() for reason in Reason} | {"not_saved"}


def test_the_manual_lists_each_rule_that_can_make_a_finding():
    section = (ROOT / "paritylab/_judge/README.md").read_text().partition("## Rules")[2].partition("\n## ")[0]
    listed = {name for row in re.findall(r"(?m)^\| (`.*?) \|", section) for name in re.findall(r"`(\w+)`", row)}
    assert listed and listed <= {node.name for _, node in nodes(ast.FunctionDef, "_judge/rules")}


def test_only_rules_call_the_judge():
    callers = {path.parent.name for path, call in nodes(ast.Call, ".") if ast.unparse(call.func) == "judge"}
    assert callers == {"rules"}


def test_the_comparators_and_rules_hold_no_threshold_of_their_own():
    numbers = [(path.name, node.value) for path, node in nodes(ast.Constant, "_compare", "_judge/rules")]
    assert [each for each in numbers if type(each[1]) is float and each[1] not in (0.0, 1.0)] == []


def test_each_constant_is_in_use():
    names = {node.attr for _, node in nodes(ast.Attribute, ".")}
    names |= {node.id for _, node in nodes(ast.Name, ".") if isinstance(node.ctx, ast.Load)}
    assert {name for name in vars(policy) if name.isupper()} <= names
