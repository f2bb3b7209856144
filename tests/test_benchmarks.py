import numpy as np
import pytest

from benchmarks.report import excess, final
from benchmarks.tasks import Task


def test_final_and_excess_weigh_episodes():
    costs, episodes = [90, 90, 30, 10, 20, 20, 40, 20, 10, 40], [1, 1, 3, 1, 1, 1, 1, 1, 2, 1]
    rows = np.column_stack([20_000 * np.arange(1, 11), np.zeros(10), episodes, np.arange(10), costs])
    assert final(rows) == pytest.approx([25 / 3, 20])
    # After the warm-up, the windows cost 25, 20, 30 and 20.
    assert excess(rows, Task("", 200_000, window=40_000, warm_up=0.2), [22]) == pytest.approx([(3 + 8) / 4])
