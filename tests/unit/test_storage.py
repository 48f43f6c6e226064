import json
import zipfile

import pandas as pd
import pytest
from helpers import ROOT

from paritylab import FormatError, ParityError, load
from paritylab._core.keys import Key, Kind
from paritylab._judge import Reason
from paritylab._result.storage import VERSION

FIXTURES = ROOT / "tests/fixtures"
FIXTURE = FIXTURES / "result-v1.parity"


def test_format_version_1_still_opens_whole():
    result = load(FIXTURE)
    first = result.first
    assert (first.step, first.tensor, first.signature, first.rank) == (2, "fc2.weight", "one shard", 1)
    assert (result.steps, result.differences["engine"]) == (4, ("Plain()", "FSDP2(world_size=2)"))
    assert len(result.table) == 140 and len(result.sensitivity()) == 8
    assert result.with_tolerance("bf16").verdict == "within_tolerance"
    assert "Where the error lies" in result.to_html()


def test_version_1_gets_typed_keys_and_keeps_its_measured_floors():
    result = load(FIXTURE)
    assert result.anchored and Key(Kind.OPTIMIZER, "fc2.weight", "exp_avg") in result._log.keys
    assert result.table.query("phase == 'gradient'").floor.max() < 1e-5


@pytest.mark.parametrize(("name", "verdict"), [("healthy", "rounding"), ("noisy", "within_tolerance")])
def test_unanchored_version_1_gets_a_true_floor_and_the_corrected_verdict(name, verdict):
    """Version 1 called both "rounding", with a floor of 2.5%. One has 1% noise in the gradient of 0.weight."""
    result = load(FIXTURES / f"result-v1-unanchored-{name}.parity")
    assert (result.verdict, result.anchored) == (verdict, False)
    assert ("a limit of 10%" in result.summary) == (name == "noisy")
    gradient = result.table.query("phase == 'gradient' and tensor == '0.weight'").iloc[0]
    assert gradient.floor < 1e-3 and gradient.limit == pytest.approx(0.1, rel=0.01)
    assert Key(Kind.CLIPPED, "0.weight") in result._log.keys and len(result.sensitivity()) == 4


def test_format_version_2_opens_whole():
    result = load(FIXTURES / "result-v2.parity")
    assert [(found.step, found.tensor, found.signature) for found in result.findings] == [
        (1, "fc2.weight", "constant ratio"),
        (2, "fc1.weight.lr", "different setting"),
    ]
    assert (result.steps, result.anchored, len(result.table)) == (3, True, 143)
    assert {Key(Kind.SETTING, "fc1.weight", "lr"), Key(Kind.TRACKED, "doubled.clipped")} <= set(result._log.keys)


def test_format_version_3_opens_with_its_rules_and_reason_codes():
    result = load(FIXTURES / "result-v3.parity")
    assert (result.first.where, result.first.rule) == ("step 1, in the gradient of fc3.weight", "beyond_floor")
    assert result.with_tolerance("fp32").reason_codes == ("no_drift",)


def test_the_doubts_of_version_3_keep_their_codes(tmp_path):
    result = load(FIXTURES / "result-v3.parity")
    result._log.findings, result._log.remarks.doubts = [], [Reason.ALL_SKIPPED()]
    result.save(tmp_path / "saved")
    assert load(tmp_path / "saved").reason_codes == ("all_skipped",)


def test_the_doubts_of_version_2_keep_their_sentences_and_have_no_code(tmp_path):
    remarks = {"doubts": ["half was not compared"], "blind": ["the floor is high"], "unchecked": [], "notes": []}
    result = load(rewritten(tmp_path / "old", findings=[], remarks=remarks))
    assert (result.reason, result.reason_codes) == ("half was not compared; and the floor is high", ("not_saved",) * 2)


def test_a_migration_reads_no_constant_of_today():
    source = (ROOT / "paritylab/_result/storage.py").read_text()
    assert "import policy" not in source and "_judge.policy" not in source and "EPSILON" not in source


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("result-*.parity")), ids=lambda path: path.stem)
def test_every_version_is_saved_again_as_todays_without_loss(path, tmp_path):
    old = load(path)
    old.save(tmp_path / "again")
    new = load(tmp_path / "again")
    assert json.loads(zipfile.Path(tmp_path / "again", "result.json").read_text())["version"] == VERSION
    pd.testing.assert_frame_equal(new.table, old.table)
    assert (new.to_json(), new._log.keys) == (old.to_json(), old._log.keys)


def test_todays_version_has_a_fixture():
    assert (FIXTURES / f"result-v{VERSION}.parity").is_file()


def rewritten(path, **changes):
    with zipfile.ZipFile(FIXTURE) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(json.loads(data) | changes) if name == "result.json" else data)
    return path


def test_damaged_files(tmp_path):
    data, path = FIXTURE.read_bytes(), tmp_path / "damaged"
    for damaged in (b"", data[: len(data) // 2], data[:300] + bytes(20) + data[320:]):
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match="truncated, corrupt"):
            load(path)
    with pytest.raises(FormatError, match="truncated, corrupt"):
        load(rewritten(path, keys=[]))
    with pytest.raises(FormatError, match=f"format version {VERSION + 1}.*Upgrade"):
        load(rewritten(path, version=VERSION + 1))
    with pytest.raises(FormatError, match="over the limit of 100"):
        load(FIXTURE, size_limit=100)


def test_a_path_that_cannot_be_written_is_an_error_that_leaves_no_file(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(ParityError, match="Cannot write"):
        load(FIXTURE).save(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
