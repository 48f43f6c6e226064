import pytest
from cases.forked import forked_jobs


@pytest.fixture
def forked():
    with forked_jobs():
        yield
