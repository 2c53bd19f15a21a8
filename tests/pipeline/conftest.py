import shutil
from contextlib import chdir

import pytest

from command import invoke
from pipelines import save, three_stages
from random_models import random_model, save_model


@pytest.fixture(scope="session")
def judge(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("judge"), random_model(seed=1))


@pytest.fixture
def job(tiny, judge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return three_stages(tiny, judge)


@pytest.fixture(scope="session")
def undisturbed(tiny, judge, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("undisturbed")):
        invoke("run", save(three_stages(tiny, judge)))
    return folder / "out"


@pytest.fixture
def finished(job, undisturbed):
    """The job, with a complete output that was made elsewhere."""
    shutil.copytree(undisturbed, "out")
    return job
