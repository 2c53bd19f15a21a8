import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# Before Triton is first imported. Real GPUs are the job of `make gpu-check`.
os.environ["TRITON_INTERPRET"] = "1"

from command import PROMPTS
from quick_interpreter import patch_once_a_launch
from random_models import random_model, save_model

patch_once_a_launch()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"), random_model())


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.parquet"
    pq.write_table(pa.table({"id": range(len(PROMPTS)), "prompt": PROMPTS}), path)
    return path
