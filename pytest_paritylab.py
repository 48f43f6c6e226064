"""paritylab's pytest plugin. It lies outside the package, so that only a test that uses it pays for importing torch."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

_WRITTEN = "parity_tape_written"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("paritylab")
    group.addoption("--parity-update", action="store_true", help="write the golden tapes of the `parity` fixture")
    group.addoption("--parity-reports", metavar="FOLDER", help="for failures' reports; by default parity-reports")
    parser.addini("parity_golden", "the folder of golden tapes; by default `golden` beside each test file")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    for report in terminalreporter.getreports("passed"):
        for tape in (value for name, value in report.user_properties if name == _WRITTEN):
            terminalreporter.write_line(f"paritylab wrote a golden tape. Commit {tape}")


def _folder_name(name: str) -> str:
    """Two tests whose ids differ only in characters that a path cannot hold must not share a tape."""
    plain = re.sub(r"[^\w.-]+", "-", name).strip("-.")[:100]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


@pytest.fixture
def parity(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`parity(script, steps=5)` fails if a script or recipe no longer trains as it did under --parity-update.

    It takes the settings of `paritylab.compare`, and returns the result.
    """
    config, file, calls = request.config, request.path, list[str]()
    place = Path(request.node.nodeid.partition("::")[0]).with_suffix("")
    chosen = config.getini("parity_golden")
    tapes = config.rootpath / chosen / place if chosen else file.parent / "golden" / file.stem
    reports = config.getoption("parity_reports")
    reports = (
        config.invocation_params.dir / Path(reports).expanduser() if reports else config.rootpath / "parity-reports"
    )

    def check(side: Any, steps: int | None = None, **settings: Any) -> Any:
        __tracebackhide__ = True
        from paritylab._api.golden import GoldenRun

        test = request.node.nodeid.partition("::")[2].replace("::", ".")
        calls.append(name := _folder_name(test) + f".{len(calls) + 1}" * bool(calls))
        golden = GoldenRun(tapes / name, reports / place / f"{name}.html", side, steps, settings)
        failure, result = golden.update() if config.getoption("parity_update") else golden.check()
        if failure:
            pytest.fail(failure, pytrace=False)
        if config.getoption("parity_update"):
            request.node.user_properties.append((_WRITTEN, os.path.relpath(golden.tape)))
        return result

    return check
