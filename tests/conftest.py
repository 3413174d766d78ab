import os
from pathlib import Path

import pytest

from sqlrl_lab.core.settings import settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # or TRL reports each trainer that a test makes


@pytest.fixture(scope="session")
def data():
    "The folder of public benchmark data."
    if not os.environ.get("SQLRL_LAB_DATA"):
        pytest.skip("Set SQLRL_LAB_DATA to a folder of the public data sets.")
    return Path(os.environ["SQLRL_LAB_DATA"])


@pytest.fixture(scope="session", autouse=True)
def scratch_folders(tmp_path_factory):
    "Tests start from an empty cache, and leave the user's cache and runs alone."
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SQLRL_LAB_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SQLRL_LAB_RUNS_DIR", str(tmp_path_factory.mktemp("runs")))
        settings.cache_clear()
        yield
