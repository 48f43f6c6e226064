"""Laying out generated Python."""

import difflib
import io
import re
import textwrap
import tokenize
from collections.abc import Iterable

_WIDTH = 110


def bracketed(opening: str, items: Iterable[str], closing: str = ")") -> str:
    """On one line if it fits, or else with as many items to a line as do."""
    items = list(items)
    if len(line := f"{opening}{', '.join(items)}{closing}") <= _WIDTH and "\n" not in line:
        return line
    lines: list[str] = []
    for item in items:
        if lines and len(joined := f"{lines[-1]} {item},") <= _WIDTH and "\n" not in joined:
            lines[-1] = joined
        else:
            lines.append(f"{item},")
    return "\n".join([opening, *indented(lines), closing])


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def block(head: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{head}:", *indented(lines)])


def merged(reference: list[str], candidate: list[str]) -> list[str]:
    """The statements of both sides as one sequence, which branches where they differ."""
    lines = []
    for tag, a, b, c, d in difflib.SequenceMatcher(None, reference, candidate, autojunk=False).get_opcodes():
        if tag == "equal":
            lines += reference[a:b]
        elif tag == "delete":
            lines.append(block("if not is_candidate", reference[a:b]))
        else:
            lines += [block("if is_candidate", candidate[c:d]), *[block("else", reference[a:b])] * (a < b)]
    return lines


def docstring(*paragraphs: str) -> str:
    """The text as a docstring. It is escaped, since it holds the user's names, which may contain anything."""
    safe = (each.replace("\\", "\\\\").replace('"', "'") for each in paragraphs)
    return '"""' + "\n\n".join(textwrap.fill(each, _WIDTH, break_long_words=False) for each in safe) + '"""'


def double_quoted(source: str) -> str:
    lines = source.split("\n")
    for kind, text, (row, start), (_, end), _ in tokenize.generate_tokens(io.StringIO(source).readline):
        if kind == tokenize.STRING and re.fullmatch(r"""'[^'"\n]*'""", text):
            lines[row - 1] = f'{lines[row - 1][:start]}"{text[1:-1]}"{lines[row - 1][end:]}'
    return "\n".join(lines)


def assembled(shards: Iterable[str]) -> str:
    """Top-level statements, with two blank lines around definitions."""
    text, spaced = "", False
    for shard in shards:
        is_block = shard.startswith(("def ", "async def ", "class ", "@", "if "))
        text += ("\n\n\n" if is_block or spaced else "\n") * bool(text) + shard
        spaced = is_block
    return text
