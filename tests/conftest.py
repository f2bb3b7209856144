import os

import pytest
import torch as th

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reports its use by default.


@pytest.fixture(autouse=True)
def one_seeded_thread():
    th.set_num_threads(1)
    th.manual_seed(0)
