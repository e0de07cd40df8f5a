import gc
import os

import pytest
import torch

# Tests run side by side, and some start several ranks.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")


def pytest_collection_finish():
    gc.freeze()  # Else every full collection walks all that torch and transformers have imported.


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("gpu")) and torch.cuda.device_count() < mark.args[0]:
        pytest.skip(f"needs {mark.args[0]} GPU(s)")
