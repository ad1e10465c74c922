import gc
import os

import pytest
import torch as th
from stable_baselines3.common.utils import set_random_seed

# Tiny networks are fastest on one thread, here and in the processes that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="let the tests see a GPU, which tests/test_cuda.py needs")


def pytest_configure(config):
    if not config.getoption("gpu"):  # the other tests compare exact numbers, and expect device="auto" to be the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that was imported


@pytest.fixture(autouse=True)
def seeded():
    set_random_seed(0)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def away_from_the_users_cache(tmp_path_factory):
    """For the fixtures that outlive a test."""
    os.environ["SB3_DTQN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty one for each test, outside its scratch folder."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SB3_DTQN_CACHE", str(folder))
    return folder
