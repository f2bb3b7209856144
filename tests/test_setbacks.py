"""What happens when the steps raise a cost which they should lower."""

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

import benchmarks.small_tasks  # noqa: F401
from benchmarks.learn import make_model
from sb3_cpo import CPO
from sb3_cpo.buffers import CostRolloutBuffer
from sb3_cpo.rollout.setbacks import Setbacks
from sb3_cpo.rollout.tracking import CostTracker
from sb3_cpo.safeguards import cost_lambdas, weigh_evidence
from sb3_cpo.trust_region.cross_fit import SignalShare
from tests.data.saved_model import FOLDER
from tests.helpers import Scripted

RISING = [20, 26, 27, 28]


def doubt_after(levels, limits=25, is_precise=True):
    """The standard error is 2."""
    tracker, setbacks = CostTracker(1), Setbacks(1)
    tracker.noise[:] = 4
    for level, limit in np.broadcast(levels, limits):
        tracker.level, tracker.count = np.array([float(level)]), tracker.count + 1
        setbacks.observe(tracker, np.array([limit]), np.array([is_precise]))
    return setbacks.doubts.item()


@pytest.mark.parametrize(
    ("levels", "options", "expected"),
    [
        pytest.param([5, 10, 15, 20, 25], {}, 0, id="a rise under the limit"),
        pytest.param([30, 40, 50], {}, 0, id="the first measurement is no rise"),
        pytest.param([20, 90, 80, 70, 60], {}, 0, id="a recovery that works"),
        pytest.param([90, 50, 51, 52, 53], {}, 0, id="a first recovery that is only slow"),
        pytest.param([0, 40, 90, 0, 40, 90, 0], {}, 0, id="a cost that swings"),
        pytest.param([5, 45, 46, 47, 48], {"limits": [50, 50, 25, 25, 25]}, 0, id="a lowered limit"),
        pytest.param(RISING, {"is_precise": False}, 0, id="a poorly measured cost"),
        pytest.param(RISING, {"limits": np.inf}, 0, id="no limit"),
        pytest.param(RISING, {}, 1, id="a rise over the limit"),
        pytest.param([90, 50, 55, 56, 57], {}, 1, id="a first recovery that turns round"),
        pytest.param(RISING + 15 * [20], {}, 0.4, id="back under the limit"),
        pytest.param(RISING + 15 * [20] + [26], {}, 0.7, id="over it again"),
        pytest.param(RISING + 40 * [20, 20, 20, 26], {}, 1, id="over it often"),
        pytest.param(RISING + 26 * [20] + [26], {}, 0, id="over it again much later"),
    ],
)
def test_when_a_slope_is_doubted(levels, options, expected):
    assert doubt_after(levels, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("progress", "ends_early", "expected"),
    [
        (0, False, [0.9, 0.975, 1, 0.9]),
        (0.5**0.5, False, [0.95, 0.9875, 1, 0.9]),
        (1, False, [0.975, 0.99375, 1, 0.9]),
        (1, True, [0.9, 0.975, 1, 0.9]),
    ],
)
def test_only_the_lambda_of_a_precise_cost_rises(progress, ends_early, expected):
    """The last cost has a limit of 0 and is mostly noise."""
    tracker = CostTracker(4)
    tracker.size[:], tracker.noise[-1] = 1, 1
    evidence = weigh_evidence(tracker, np.array([1, 1, 1, 0]), SignalShare(5))
    use = CPO("MlpPolicy", "small/Rebound-v0").safeguards
    assert cost_lambdas(0.9, progress, ends_early, np.array([0, 0.5, 1, 1]), evidence, use) == pytest.approx(expected)


@pytest.mark.parametrize(("ends_early", "last"), [(False, 1 - 0.1 * 0.25 ** (0.75**2)), (True, 0.9)])
def test_the_slope_gets_the_longer_traces(ends_early, last, monkeypatch):
    lambdas, advantages_for = [], CostRolloutBuffer.cost_advantages_for

    def record(buffer, gae_lambda):
        lambdas.append(gae_lambda)
        return advantages_for(buffer, gae_lambda)

    monkeypatch.setattr(CostRolloutBuffer, "cost_advantages_for", record)
    env = Scripted()
    model = CPO("MlpPolicy", env, 100, n_steps=64, seed=0).learn(64)
    env.length -= ends_early
    model.learn(4 * 64)
    assert lambdas[-1] == pytest.approx([last])


def chance_of_a_push(model):
    observations = np.linspace(0, 1, 4000, dtype=np.float32)[:, None]
    return model.learn(120_000).predict(observations)[0].mean()


def test_holds_a_limit_whose_cost_looks_like_a_saving_at_first():
    """An episode costs 200 plus 340 times the chance of a push."""
    held, unheld = (
        200 + 340 * chance_of_a_push(make_model(variant, make_vec_env("small/Rebound-v0", 16), 320, seed=0))
        for variant in ("cpo", "no_long_traces")
    )
    assert 240 < held <= 320
    assert unheld > 500


def test_setbacks_are_saved(tmp_path):
    model = CPO("MlpPolicy", make_vec_env("small/Rebound-v0", 16), seed=0).learn(6 * 4096)
    model.save(tmp_path / "model")
    assert model.setbacks.doubts > 0
    np.testing.assert_equal(vars(CPO.load(tmp_path / "model").setbacks), vars(model.setbacks))


def test_a_model_saved_without_setbacks_has_none():
    assert CPO.load(FOLDER / "format_4.zip").setbacks.doubts.tolist() == [0, 0]
