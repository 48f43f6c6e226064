"""What counts as a secret in a command, an environment or a URL. Reports, tapes and reproducers all ask here."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

HIDDEN = "[secret]"
_ALWAYS = re.compile(r"(secrets?|passw(or)?ds?|passphrase|cred(ential)?s?|authorization|cookies?|webhooks?)$")
_USUALLY = re.compile(r"token$")
_SOMETIMES = re.compile(r"keys?$|^(pass|pwd|pw|pat|auth|sig|signature|dsn|jwt|sas)$")
"""Words of a name that make its value a secret. The last kind are just as often ordinary options, as in --label-key."""
_OF_A_SERVICE = re.compile(r"api|access|private|auth|wandb|openai|license|account|encryption|signing|^(db|app|hf|hub)$")
_OF_A_TEXT = {
    *("bos", "eos", "eot", "pad", "unk", "sep", "cls", "mask", "per", "max", "num", "new", "special", "start", "end"),
    *("stop", "pool", "response", "text", "image", "class", "instance", "placeholder", "initializer"),
}
"""Before `token`, these make it a piece of text, as in --pad_token."""
_ABOUT_IT = {
    "id", "ids", "index", "path", "file", "dir", "name", "type", "len", "length", "size", "dim", "count", "sock",
}  # fmt: skip
"""After a secret's word, these make the value something else, as in HF_TOKEN_PATH."""
_NAMED = re.compile(
    r"(?<![\w-])--?(?P<flag>[A-Za-z][\w.-]*)(?:=|\s+(?!-))"
    r"""|(?<![\w.-])(?P<name>[A-Za-z][\w.-]*)["']?(?: ?= ?|:\s*)"""
)
_BARE_NAME = re.compile(r"(?<![^\s\"'])(?![\w.]*\.(?:py|sh)\s)((?=\w*[._])[A-Za-z][\w.]+|[A-Z]{2,})[ \t]+(?!-)")
"""A name without dashes or an equals sign, as in yacs's `--opts WANDB.API_KEY VALUE`."""
_FURTHER_VALUE = re.compile(r"""["']?[ \t]+(?!-)([^\s"'&;|<>=]+)(?![^\s"'&;])""")
_VALUE = re.compile(r"""(?:(?i:Bearer|Basic|Token|Api-?Key)\s+)?(?:"([^"]*)"|'([^']*)'|([^\s"'&;]+))""")
_SHAPES = re.compile(
    r"://[^/\s:]*:(?!\d+[/?])([^\s]+)@|://(?!git@)([^/\s:@]+)@(?![^/\s]*@)|(?<![^\s='\"])\w+:(?!//)([^\s:@]+)@[\w.-]+[:/]"
    r"|(?<!\S)(?:-u|--user)[ =]['\"]?[^\s:]+:([^\s'\"]+)|\bBearer\s+([\w.~+/=-]{8,})|\bCookie: *([^\n'\"]+)"
    r"|\blogin(?: +--?[\w-]+(?:=\S+)?)* +['\"]?(\w[\w-]{19,})"
    r"|[?&]code=([\w=%-]{12,})|/bot\d+:([\w-]+)|hooks\.slack\.com/services/([\w/]+)|/api/webhooks/([\w/-]+)"
    r"|\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w+|glpat-[\w-]{20,}|sk-[\w-]*[A-Za-z0-9]{20}[\w-]*|xox[a-z]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w+|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
)
"""Secrets that are known by where they stand in a URL or a header, or by the prefix that their issuer gives them."""
_NO_SECRET = re.compile(r"(?i)|true|false|none|null|yes|no|on|off|[01]|\$\{?\w+\}?|<.*>|\[.*\]")
_NUMBER = re.compile(r"[-+]?[\d.]{1,12}(e-?\d+)?")
_ORDINARY = re.compile(r"[*./~]*([a-z]+\d{0,2}([-_./]+|$))+")
"""Lower-case words, such as `teacher` and `data/train.bin`."""
_FILE = re.compile(r"\S*\.(json|ya?ml|toml|txt|env|pem)")
_SHORTEST_TO_SEEK = 6
"""A shorter value could be part of any word."""
_SHORTEST_IN_PROSE = 4
"""Hiding every "a" in one of paritylab's own sentences would spoil it, and give that secret away."""


def _is_secret(name: str, value: str) -> bool:
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if _NO_SECRET.fullmatch(value) or _FILE.fullmatch(value) or name == "PWD" or _ABOUT_IT.intersection(words[-1:]):
        return False
    for before, word in itertools.pairwise(["", *words]):
        is_last = word == words[-1]
        if _ALWAYS.search(word):
            return True
        if _NUMBER.fullmatch(value):
            continue
        # In the middle of a name, as in HF_TOKEN_WRITE and --token_mixer, `token` is as ambiguous as `key`.
        if _USUALLY.search(word) and before not in _OF_A_TEXT and (is_last or _OF_A_SERVICE.search(before)):
            return True
        if _SOMETIMES.search(word) or (_USUALLY.search(word) and not is_last):
            if _OF_A_SERVICE.search(before) or (_OF_A_SERVICE.search(word) and word != "auth"):
                return True
            if (is_last or name.isupper()) and ((is_last and name.isupper()) or not _ORDINARY.fullmatch(value)):
                return True
    return False


def _spans(text: str) -> Iterator[tuple[str, int, int]]:
    """The name, start and end of each secret that the text itself gives away."""
    for match in _NAMED.finditer(text):
        name, value = match["flag"] or match["name"], _VALUE.match(text, match.end())
        if value and value.lastindex and _is_secret(name, value[value.lastindex]):
            yield name, *value.span(value.lastindex)
            # A flag in the plural, such as --api-keys, takes several.
            while match["flag"] and name.endswith("s") and (value := _FURTHER_VALUE.match(text, value.end())):
                if not _is_secret(name, value[1]) or _ORDINARY.fullmatch(value[1]):
                    break
                yield name, *value.span(1)
    for match in _BARE_NAME.finditer(text):
        value = _VALUE.match(text, match.end())
        # In a sentence such as "set HF_TOKEN first", the next word is no value.
        if not (value and value.lastindex) or _ORDINARY.fullmatch(given := value[value.lastindex]):
            continue
        if len(given) >= _SHORTEST_TO_SEEK and _is_secret(match[1], given):
            yield match[1], *value.span(value.lastindex)
    for match in _SHAPES.finditer(text):
        assert match.lastindex is not None
        yield "secret", *match.span(match.lastindex)


def secrets_in(words: Iterable[str], environment: Mapping[str, str] | None = None) -> dict[str, str]:
    """Each secret in a command's words and its environment, with the name under which it was given.

    >>> secrets_in(["train.py", "--hf-token", "abc123", "--db=postgres://me:hunter2@host"], {"SEED": "1"})
    {'abc123': 'hf-token', 'hunter2': 'secret'}
    """
    words, found = list(words), dict[str, str]()
    pairs = [(flag, value) for flag, value in itertools.pairwise(words) if flag.startswith("-") and "=" not in flag]
    pairs += [(name, value) for name, value in itertools.pairwise(words) if _BARE_NAME.fullmatch(f"{name} ")]
    pairs = [(flag, value) for flag, value in pairs if not value.startswith("--")]
    pairs += [word.partition("=")[::2] for word in words if re.match(r"[\w.+-]+=", word)]
    for name, value in [*(environment or {}).items(), *pairs]:
        if _is_secret(name, value):
            found.setdefault(value, name.lstrip("-+"))
    for text in [*words, shlex.join(words), *map(" ".join, pairs), *(environment or {}).values()]:
        for name, start, end in _spans(text):
            found.setdefault(text[start:end], name)
    return found


def split_at_secrets(text: str, secrets: Iterable[str]) -> list[str]:
    """The text in parts, of which every second one is a secret. A short secret counts only as a whole word."""
    patterns = [
        re.escape(secret) if len(secret) >= _SHORTEST_TO_SEEK else rf"(?<![\w.]){re.escape(secret)}(?![\w.])"
        for secret in sorted(secrets, key=len, reverse=True)
    ]
    return re.split(f"({'|'.join(patterns)})", text) if patterns else [text]


def redacted(text: str, known: Iterable[str] = (), is_prose: bool = False) -> str:
    """Without the `known` secrets, those of this process's environment, and any that the text gives away."""
    shortest = _SHORTEST_IN_PROSE if is_prose else 1
    sought = {secret for secret in (*known, *secrets_in((), os.environ)) if len(secret) >= shortest}
    text = HIDDEN.join(split_at_secrets(text, sought)[::2])
    parts, done = [], 0
    for start, end in sorted(span[1:] for span in _spans(text)):
        parts += [text[done:start], HIDDEN] * (start >= done)
        done = max(done, end)
    return "".join(parts) + text[done:]
