import pytest

from row_prompts import Rows


@pytest.fixture
def rows(tiny, tmp_path):
    return Rows(tiny, tmp_path)
