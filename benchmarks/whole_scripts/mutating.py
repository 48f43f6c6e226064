"""Drawing a one-line fault, and writing the two sides that differ by it."""

import ast
import copy
import re
from typing import NamedTuple

PARTS = ("data", "loss", "loop", "clipping", "optimizer", "averaging", "resume")
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
OPERATORS |= {ast.Eq: ast.NotEq, ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.LtE: ast.Lt}
NAMES = {"mean": "sum", "sum": "mean", "AdamW": "Adam", "Adam": "AdamW", "min": "max", "max": "min", "std": "var"}
NAMES |= {"zeros": "ones", "randn": "rand", "randn_like": "rand_like", "add_": "sub_", "mse_loss": "l1_loss"}
SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)


class Fault(NamedTuple):
    part: str
    number: int
    before: str
    after: list[str]
    """The statements in its place: none, one, or the same one twice."""
    condition: tuple[str, str] | None
    """For an `if` or a `for`: the expression that has changed, before and after."""


def _lines_by_part(source):
    part, found = "other", {}
    for number, line in enumerate(source.splitlines(), 1):
        found[number] = part = match[1] if (match := re.fullmatch(r"\s*# part: (\w+)", line)) else part
    return found


def _changes(tree):
    """Each way to change one node of a statement or an expression."""
    for at, node in enumerate(ast.walk(tree)):
        edits = []
        if isinstance(node, ast.Constant) and isinstance(value := node.value, int | float):
            others = [not value] if isinstance(value, bool) else [value + 1, value - 1]
            edits = [{"value": each} for each in ([value * 0.5, value * 1.05] if isinstance(value, float) else others)]
        elif isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in OPERATORS:
            edits = [{"op": OPERATORS[type(node.op)]()}]
        elif isinstance(node, ast.Compare) and type(node.ops[0]) in OPERATORS:
            edits = [{"ops": [OPERATORS[type(node.ops[0])](), *node.ops[1:]]}]
        elif isinstance(node, ast.Attribute) and node.attr in NAMES:
            edits = [{"attr": NAMES[node.attr]}]
        elif isinstance(node, ast.Call):
            edits = [{"keywords": [other for other in node.keywords if other is not one]} for one in node.keywords]
            edits += [{"args": [*node.args[1::-1], *node.args[2:]]}] * (len(node.args) > 1)
        for edit in edits:
            vars(list(ast.walk(changed := copy.deepcopy(tree)))[at]).update(edit)
            yield ast.unparse(changed)


def faults_in(source):
    """By part, a list for each line."""
    parts, lines, found = _lines_by_part(source), source.splitlines(), {}
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, (*SIMPLE, ast.If, ast.For)) or (part := parts[node.lineno]) not in PARTS:
            continue
        text, own = lines[node.lineno - 1].strip(), []
        if isinstance(node, SIMPLE) and node.lineno == node.end_lineno:
            afters = [[changed] for changed in _changes(node)]
            is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
            afters += [[], [text, text]] * (is_call or isinstance(node, ast.AugAssign))
            own = [Fault(part, node.lineno, text, after, None) for after in afters]
        elif text.startswith(("if ", "for ")) and text.endswith(":"):
            old = ast.get_source_segment(source, tested := node.test if isinstance(node, ast.If) else node.iter)
            own = [Fault(part, node.lineno, text, [text.replace(old, new)], (old, new)) for new in _changes(tested)]
        if own:
            found.setdefault(part, []).append(own)
    return found


def _replaced(source, number, statements):
    lines = source.splitlines()
    indent = re.match(r"\s*", lines[number - 1])[0]
    lines[number - 1 : number] = [indent + each for each in statements]
    return "\n".join(lines) + "\n"


def as_copy(source, fault, random):
    """The faulty copy, with three harmless edits beside the fault, and the numbers of its faulty lines."""
    tree, lines = ast.parse(source), source.splitlines()
    assignments = (n for n in ast.walk(tree) if isinstance(n, ast.Assign) and n.lineno == n.end_lineno != fault.number)
    for node in random.sample(list(assignments), 3):
        value = ast.get_source_segment(source, node.value)
        source = _replaced(source, node.lineno, [f"{lines[node.lineno - 1].strip().removesuffix(value)}[({value})][0]"])
    faulty = _replaced(source, fault.number, fault.after or ["pass"])
    return faulty, {fault.number + offset for offset in range(len(fault.after) or 1)}


def behind_switch(source, fault):
    """One file for both sides, with the fault under $FAULT, and the numbers of its faulty lines."""
    if fault.condition:
        old, new = fault.condition
        statements = [fault.before.replace(old, f"(({new}) if FAULT else ({old}))")]
    else:
        statements = ["if FAULT:", *(f"    {each}" for each in fault.after or ["pass"]), "else:", f"    {fault.before}"]
    _, rest = _replaced(source, fault.number, statements).split("\n", 1)
    own = range(fault.number, fault.number + max(len(statements) - 2, 1))
    return f'import os; FAULT = os.environ.get("FAULT")\n{rest}', set(own)
