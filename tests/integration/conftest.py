import pytest
from cases.forked import forked_jobs


@pytest.fixture
def forked():
    with forked_jobs():
        yield


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
