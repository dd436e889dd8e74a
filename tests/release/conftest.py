import pytest

from projects import unpacked


@pytest.fixture
def project(tmp_path):
    return unpacked(tmp_path)
