import os

import pytest
import torch as th

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reports its use by default.


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="leave the GPU visible, for tests/test_cuda.py")


def pytest_configure(config):
    """The other tests compare with tensors on the CPU, where ``device="auto"`` has to put their models too."""
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def one_seeded_thread():
    th.set_num_threads(1)
    th.manual_seed(0)
