"""Other people's environments, with their own ways of reporting a cost."""

import pytest
from stable_baselines3.common.env_util import make_vec_env

from examples import highway
from sb3_cpo import CPO, Constraint
from tests.helpers import Hooks


def test_highway_example(capsys):
    pytest.importorskip("highway_env")
    report = highway.main(steps=48, n_eval_episodes=2)
    assert report.mean_costs["crashed"] in (0, 0.5, 1)
    assert "ep_cost_mean/crashed" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"cost_limit=\{'crashed': limit\}"):
        CPO("MlpPolicy", highway.make_env()).learn(1)


def test_bullet_safety_gym_reports_the_parts_of_its_cost_only_when_they_occur(capfd):
    with capfd.disabled():  # It redirects the real stdout and stderr.
        pytest.importorskip("bullet_safety_gym")
        env = make_vec_env("SafetyBallRun-v0", seed=0)
    keys, infos = ["cost_velocity_violation", "cost_outside_bounds"], []
    model = CPO("MlpPolicy", env, dict.fromkeys(keys, Constraint(5, default=0)), n_steps=500, seed=0)
    model.learn(1000, Hooks(lambda callback: infos.extend(callback.locals["infos"])))
    assert model.total_costs == {key: sum(key in info for info in infos) for key in keys}
    assert sum(model.total_costs.values()) > 0
