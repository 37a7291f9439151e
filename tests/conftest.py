import atexit
import ctypes
import gc
import os
import sysconfig
from pathlib import Path

import pytest

SLOWEST = ["kernels", "models", "split", "faults", "memory", "oracles", "drafts", "predict", "low_ram", "batch"]
SLOWEST += ["threads", "fuzz", "platforms", "browser"]  # by then the site is built, and Chromium gets a core


def use_the_nvrtc_that_knows_a_v100():
    """PyPI's torch loads CUDA 13's, and the first one stays. So this comes before anything imports torch."""
    for library in Path(sysconfig.get_path("purelib")).glob("nvidia/cuda_nvrtc/lib/libnvrtc.so.12"):
        from cuda.bindings import nvrtc

        ctypes.CDLL(library)
        nvrtc.nvrtcVersion()


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    from strata_nb.model.draft import write_small_model

    return write_small_model(tmp_path_factory.mktemp("models") / "small.gguf", mtp=True)


@pytest.fixture(scope="module", autouse=True)
def libraries_set_aside():
    """Each load collects garbage, and should not have to search all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


def pytest_configure(config):
    if config.getoption("numprocesses", None) and "PYTEST_XDIST_WORKER" not in os.environ:
        return  # this process only hands the tests out
    gc.disable()
    use_the_nvrtc_that_knows_a_v100()
    import torch

    if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads would spin while they wait for another worker's core
        torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or triton would report leaks


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that parallel workers end together."""
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA card")
