import numpy as np
import pytest
import torch as th

from benchmarks.ablations import STUDY
from benchmarks.learn import ABLATIONS, make_model
from benchmarks.report import excess, final
from benchmarks.tasks import Task
from tests.helpers import Scripted, flat


def test_final_and_excess_weigh_episodes():
    costs, episodes = [90, 90, 30, 10, 20, 20, 40, 20, 10, 40], [1, 1, 3, 1, 1, 1, 1, 1, 2, 1]
    rows = np.column_stack([20_000 * np.arange(1, 11), np.zeros(10), episodes, np.arange(10), costs])
    assert final(rows) == pytest.approx([25 / 3, 20])
    # After the warm-up, the windows cost 25, 20, 30 and 20.
    assert excess(rows, Task("", 200_000, window=40_000, warm_up=0.2), [22]) == pytest.approx([(3 + 8) / 4])


def test_the_study_turns_off_every_addition():
    assert {variant for _, variants in STUDY.values() for variant in variants} == set(ABLATIONS)


def test_each_ablation_changes_the_run():
    def train(variant):
        env = Scripted(lambda env, action: {"cost": float(action[0] > 0.8 and env.np_random.random() < 0.5)})
        settings = ",n_steps=32,target_kl=0.003"
        model = make_model(variant + settings, env, 0.5, seed=0)
        return flat(model.learn(12 * 32).policy)

    default = train("cpo")
    assert th.equal(train("cpo"), default)
    # Long traces need a cost that is measured well: see ``test_setbacks.py``.
    assert [variant for variant in ABLATIONS if th.equal(train(variant), default)] == ["no_long_traces"]
