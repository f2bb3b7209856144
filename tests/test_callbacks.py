import numpy as np
import pytest
from sb3_contrib import ARS
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import (
    CallbackList,
    EvalCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_cpo import CPO, Constraint, CostEvalCallback, CostLogCallback
from sb3_cpo.progress import CostProgressBarCallback
from tests.helpers import ACTION_SPACES, Hooks, Scripted


class Dumps(KVWriter):
    """Keeps every table that a model's logger writes."""

    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))


class Staged(Scripted):
    """Episodes of one step. Each stage is a reward and a list of costs to cycle through."""

    def __init__(self, stages):
        super().__init__(length=1)
        self.stages, self.stage, self.played = stages, -1, []

    def advance(self, callback):
        self.stage += 1
        self.played.append(0)

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        reward, costs = self.stages[self.stage]
        cost = costs[self.played[-1] % len(costs)]
        self.played[-1] += 1
        return obs, reward, terminated, truncated, {"cost": cost, "heat": 0}


def run(stages, limit=10, limits_by_step=None, **options):
    """Evaluate once per stage, at steps 1, 2, ..."""
    env = Staged(stages)
    model = CPO("MlpPolicy", Scripted(lambda env, action: {"cost": 0, "heat": 0}), limit, n_steps=16)
    callback = CostEvalCallback(Monitor(env), eval_freq=1, verbose=0, **options)

    def before(hook):
        env.advance(hook)
        if hook.n_calls in (limits_by_step or {}):
            model.cost_limit = limits_by_step[hook.n_calls]

    model.learn(16, [Hooks(before), callback, Hooks(lambda hook: hook.n_calls < len(stages))])
    return callback, env


def saved_step(folder):
    return CPO.load(folder / "best_model").num_timesteps


@pytest.mark.parametrize(
    "stages, limit, best, reward",
    [
        ([(9, [30]), (1, [2]), (3, [8, 9]), (8, [11]), (2, [0])], 10, 3, 3),
        ([(9, [30]), (1, [12]), (5, [20])], 10, 2, -np.inf),
        ([(1, [0]), (2, [0]), (9, [0] * 60 + [1])], 0, 2, 2),
        ([(1, [0]), (9, [0] * 9 + [1])], Constraint(0.05, "probability"), 1, 1),
        ([(1, [2]), (9, [1, 2, 1, 2, 1, 1, 2, 200])], 10, 1, 1),
        ([(1, [2]), (9, [0, 19.8])], 10, 1, 1),
    ],
    ids=["within", "least violation", "zero", "lucky chance", "lucky sum", "too close to tell"],
)
def test_the_best_model(stages, limit, best, reward, tmp_path):
    callback, _ = run(stages, limit, best_model_save_path=tmp_path)
    assert (saved_step(tmp_path), callback.best_mean_reward) == (best, reward)
    assert callback.best_report.mean_reward == stages[best - 1][0]
    assert callback.last_report.mean_reward == callback.last_mean_reward == stages[-1][0]


def test_only_contenders_play_more_episodes():
    _, env = run([(5, [2]), (4, [2]), (9, [30]), (9, [0, 19.8])], max_eval_episodes=50)
    assert env.played == [20, 5, 5, 50]


def test_the_best_model_follows_the_limit(tmp_path):
    stages = [(9, [8]), (2, [3]), (1, [3])]
    callback, _ = run(stages, limits_by_step={2: 5}, best_model_save_path=tmp_path)
    assert (saved_step(tmp_path), callback.best_mean_reward) == (2, 2)

    run(stages, limits_by_step={3: {"heat": 1}}, best_model_save_path=tmp_path, log_path=tmp_path)
    assert saved_step(tmp_path) == 3
    with np.load(tmp_path / "evaluations.npz") as file:
        np.testing.assert_equal(file["costs"][:, 0], [8, 3, np.nan])
        np.testing.assert_equal(file["cost_limit/heat"], [np.nan, np.nan, 1])


@pytest.mark.parametrize("slot", ["callback_on_new_best", "callback_after_eval"])
def test_a_reward_threshold_stops_only_a_safe_policy(slot):
    stages = [(9, [30]), (9, [20]), (1, [2]), (6, [2]), (7, [2])]
    assert run(stages, **{slot: StopTrainingOnRewardThreshold(5)})[0].num_timesteps == 4


def test_patience_runs_only_once_a_policy_is_safe():
    stages = [(9, [30])] * 3 + [(1, [2]), (9, [30]), (2, [2])] + [(1, [2])] * 4
    stop = CallbackList([StopTrainingOnNoModelImprovement(1)])
    assert run(stages, callback_after_eval=stop)[0].num_timesteps == 8


def test_files_and_logs_are_those_of_eval_callback(tmp_path):
    def evaluate(kind, **options):
        def env():
            info = lambda env, action: {"heat": env.age, "is_success": env.steps % 16 == 0}  # noqa: E731
            return VecNormalize(make_vec_env(lambda: Scripted(info), 2, seed=0), training=False)

        model, folder = PPO("MlpPolicy", env(), n_steps=8, batch_size=16, n_epochs=1, seed=0), tmp_path / kind.__name__
        model.env.obs_rms.mean += 3
        dumps = Dumps(model)
        model.learn(32, kind(env(), None, None, 4, 8, folder, folder, True, verbose=0, **options))
        return dict(np.load(folder / "evaluations.npz")), dumps.rows[0]

    theirs, their_log = evaluate(EvalCallback)
    ours, our_log = evaluate(CostEvalCallback, cost_limit={"heat": 5})
    assert set(ours) - set(theirs) == {"costs/heat", "cost_limit/heat"}
    for name in ("timesteps", "results", "ep_lengths", "successes"):
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)
    assert ours["costs/heat"].tolist() == [[36] * 4] * 2
    assert our_log == pytest.approx({**their_log, "eval/mean_cost/heat": 36, "eval/cost_limit/heat": 5}, abs=1e-5)


def test_episodes_that_never_end(monkeypatch, tmp_path):
    monkeypatch.setattr("sb3_cpo.evaluation.AVERAGE_PATIENCE", 64)
    env = Monitor(Scripted(lambda env, action: {"cost": env.age % 2}, length=None))
    callback = CostEvalCallback(env, eval_freq=8, log_path=tmp_path)
    CPO("MlpPolicy", Scripted(), Constraint(0.6, "average"), n_steps=16).learn(16, callback)
    assert np.load(tmp_path / "evaluations.npz")["costs"].tolist() == [[0.5] * 5] * 2
    assert callback.best_mean_reward == callback.best_report.mean_reward


def test_bad_arguments_are_refused_before_training():
    env = Scripted()
    with pytest.raises(ValueError, match="Make a second environment"):
        CPO("MlpPolicy", env, 1).learn(1, CostEvalCallback(env))
    for make in (CostLogCallback, lambda **options: CostEvalCallback(env, **options)):
        with pytest.raises(TypeError, match="must be a number"):
            make(cost_limit="25")


def test_ars_has_no_costs_to_log():
    with pytest.raises(TypeError, match="ARS shows its callbacks no infos"):
        ARS("LinearPolicy", Scripted()).learn(1, CostLogCallback(1))


def test_an_environments_discounted_limit_is_not_measured_with_another_gamma():
    metadata = {"cost_limit": Constraint(2, "discounted"), "gamma": 0.5}
    for make in (CostLogCallback, lambda: CostEvalCallback(Monitor(Scripted(metadata=metadata)), eval_freq=1)):
        with pytest.raises(ValueError, match=r"discounted by 0\.5, but gamma is 0\.99"):
            A2C("MlpPolicy", Scripted(metadata=metadata)).learn(1, make())


KINDS = {"sum": Constraint(1), **{kind: Constraint(1, kind) for kind in ("discounted", "average", "probability")}}


def counting_env():
    def info(env, action):
        return dict.fromkeys(KINDS, env.steps % 7 == 0)

    return make_vec_env(lambda: Scripted(info, actions=ACTION_SPACES["discrete"], length=5), 2)


def cost_figures(dumps):
    return [{name: value for name, value in row.items() if "cost" in name and "rollout/" in name} for row in dumps.rows]


def test_the_log_is_cpos_over_several_calls_of_learn():
    logs = []
    for model in (CPO("MlpPolicy", counting_env(), KINDS, n_steps=16), A2C("MlpPolicy", counting_env(), n_steps=16)):
        dumps, callback = Dumps(model), CostLogCallback(KINDS)
        for reset in (True, False):
            model.learn(32, callback, log_interval=1, reset_num_timesteps=reset)
        logs.append(cost_figures(dumps))
    assert [len(row) for row in logs[0]] == [12, 12]
    assert logs[1] == [pytest.approx(row) for row in logs[0]]


def test_an_off_policy_log_has_costs_in_every_table():
    model = DQN("MlpPolicy", counting_env(), buffer_size=100, gamma=0.5, train_freq=3)
    dumps = Dumps(model)
    model.learn(30, CostLogCallback(KINDS), log_interval=2)
    # Steps 7 and 14 cost 1: the second step of the second episode, and the fourth of the third.
    rows = cost_figures(dumps)
    assert [row["rollout/total_cost/sum"] for row in rows] == [0, 2, 4]
    assert [rows[-1][f"rollout/ep_cost_mean/{kind}"] for kind in KINDS] == pytest.approx(
        [2 / 3, (0.5 + 0.5**3) / 3, 2 / 15, 2 / 3]
    )


def test_episodes_that_began_unseen_are_not_counted():
    model = A2C("MlpPolicy", Scripted(lambda env, action: {"cost": 1}, metadata={"cost_limit": 3}), n_steps=12).learn(
        12
    )
    dumps = Dumps(model)
    model.learn(12, CostLogCallback(), log_interval=1, reset_num_timesteps=False)
    assert cost_figures(dumps) == [{"rollout/total_cost": 12, "rollout/cost_limit": 3, "rollout/ep_cost_mean": 8}]


def test_the_progress_bar_shows_each_cost_as_text(capsys):
    limits = {"[/red]{x}": 4, ":fire:": 20, "free": np.inf}
    model = CPO("MlpPolicy", Scripted(lambda env, action: dict.fromkeys(limits, 1)), limits, n_steps=4)
    model.learn(8, CostProgressBarCallback())
    shown = capsys.readouterr().out
    for text in ("100%", f"return {model.ep_info_buffer[0]['r']:.4g}", "[/red]{x} 8, OVER 4", ":fire: 8, within 20"):
        assert text in shown
    assert shown.rstrip().endswith("free 8")
