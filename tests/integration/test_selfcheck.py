"""`paritylab selfcheck`, on a few of its checks."""

import dataclasses
import json
import os
import shutil
import sys

import pytest
import torch
from helpers import ROOT, run

from paritylab import compare
from paritylab._cli import main as cli
from paritylab._cli.selfcheck.checks import Check, all_checks
from paritylab.engines import Engine
from paritylab.engines import __all__ as exported
from paritylab.engines.catalog import engine_classes
from paritylab.examples import mlp

QUICKEST = "Plain, 2 microbatches"


def named(*names):
    return [check for check in all_checks() if check.name in names]


@pytest.fixture
def selfcheck(monkeypatch, capsys, tmp_path):
    """checks -> the exit status, the printed text and the JSON"""

    def run_only(checks):
        monkeypatch.setattr(cli, "all_checks", lambda: checks)
        status = cli.main(["selfcheck", "--device=cpu", f"--json={tmp_path / 'rows.json'}"])
        return status, capsys.readouterr().out, json.loads((tmp_path / "rows.json").read_text())

    return run_only


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Absent(Engine):
    library = "no_such_library"


ABSENT = Check("absent", lambda device: compare(mlp(), mlp().replace(engine=_Absent()), device=device))


def fields(value):
    return {key: fields(each) for key, each in value.items()} if isinstance(value, dict) else type(value)


def test_it_passes_names_skips_and_stand_ins_and_keeps_its_format(selfcheck):
    status, text, saved = selfcheck([*named("resume, FSDP2 offload", "record and diff"), ABSENT])
    assert (status, saved["ok"]) == (0, True), text
    assert [row["status"] for row in saved["rows"]] == ["held"] * 4 + ["skipped"]
    assert all(row["found"] == row["planted"] for row in saved["rows"][:4])
    # A resume must load the very bits that were saved. The fault's margin is thus infinite, which is written as null.
    assert [row["margin"] and row["margin"] > 1 for row in saved["rows"]] == [True, None, True, True, None]
    assert "- absent: no_such_library is not installed" in text
    assert "- resume, FSDP2 offload: FSDP2 offload ran from CPU to CPU" in text

    first = json.loads((ROOT / "tests/fixtures/selfcheck-v1.json").read_text())
    assert (saved["format"], saved["version"]) == (first["format"], first["version"])
    assert first.keys() <= saved.keys() and first["machine"].keys() <= saved["machine"].keys()
    first["rows"][1]["margin"] = None
    for old, new in zip(first["rows"], saved["rows"], strict=True):
        assert all(fields(new[key]) == fields(old[key]) for key in old.keys() - {"environment"})


def test_it_carries_on_after_an_error_and_wants_a_fault_at_its_own_place(selfcheck):
    healthy, faulty = named("record and diff")

    def expected_at(**place):
        fault = dataclasses.replace(faulty.fault, place=faulty.fault.place._replace(**place))
        return dataclasses.replace(faulty, fault=fault)

    unequal = dataclasses.replace(healthy, same_bits=True)
    checks = [Check("crash", lambda device: 1 / 0), expected_at(step=3), expected_at(tensor="fc1.weight"), unequal]
    status, text, saved = selfcheck([*checks, healthy])
    assert (status, saved["ok"]) == (1, False)
    assert [row["status"] for row in saved["rows"]] == ["failed"] * 4 + ["held"]
    assert "ZeroDivisionError" in text and "1 held, 4 failed, 0 skipped" in text


def test_skipping_everything_is_no_pass(selfcheck):
    assert selfcheck([ABSENT])[0] == 1


def test_a_missing_gpu_is_an_error_and_no_fallback(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert cli.main(["selfcheck", "--device", "cuda"]) == 2
    assert "sees no GPU" in capsys.readouterr().err


def test_every_engine_has_a_healthy_and_a_faulty_check():
    covered = {(check.name.partition(",")[0], check.fault is None) for check in all_checks()}
    assert {(name, healthy) for name in engine_classes() if name in exported for healthy in (True, False)} <= covered


def break_judge(package, how):
    """The only place that knows how the judge decides."""
    verdict = {"blind": "np.zeros_like(ruling.departed)", "accusing": "gaps.distance > 0"}[how]
    with (package / "_judge/rule.py").open("a") as source:
        source.write(f"""
def judge(gaps, floors, policy, honest=judge):
    import dataclasses
    ruling = honest(gaps, floors, policy)
    return dataclasses.replace(ruling, suspect=np.zeros_like(ruling.suspect), departed={verdict})
""")


@pytest.mark.parametrize(
    ("how", "planted", "complaint"), [("blind", True, "Missed the fault"), ("accusing", False, "False alarm")]
)
def test_it_fails_when_the_judge_is_broken(how, planted, complaint, tmp_path):
    shutil.copytree(ROOT / "paritylab", tmp_path / "paritylab")
    break_judge(tmp_path / "paritylab", how)
    program = f"""
from paritylab._cli import main as cli
checks = [check for check in cli.all_checks() if check.name == {QUICKEST!r}]
cli.all_checks = lambda: checks
raise SystemExit(cli.main(["selfcheck", "--device=cpu", "--json=rows.json"]))
"""
    done = run(sys.executable, "-c", program, expect=1, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert complaint in done.stdout, done.stdout + done.stderr
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["status"] for row in rows if bool(row["planted"]) == planted] == ["failed"]
