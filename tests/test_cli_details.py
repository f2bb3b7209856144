"""The commands' details, in this process."""

import json
import math
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import optuna
import pandas as pd
import pytest
import torch as th
from gymnasium.envs.registration import EnvSpec
from rl_zoo3.gym_patches import PatchedTimeLimit
from sb3_contrib import ARS
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from sb3_cpo import CPO, Constraint, tabular
from sb3_cpo.cli import export, extras
from sb3_cpo.cli.hyperparams import PACKAGED, find_entry, read_entries
from sb3_cpo.cli.limits import override_limits, read_limits
from sb3_cpo.cli.loading import make_env
from sb3_cpo.cli.main import main, parse_arguments
from sb3_cpo.cli.plot import find_logs, plot_logs, read_log
from sb3_cpo.cli.runs import find_model
from sb3_cpo.cli.summary import Result, plot_results
from sb3_cpo.cli.trials import CostTrialCallback
from sb3_cpo.constraints import parse_cost_limit
from sb3_cpo.penalty_trpo import PenaltyTRPO
from tests import cli_envs
from tests.helpers import flat

# Importing the zoo replaces Gymnasium's wrapper, and the other test files share this process.
gym.wrappers.TimeLimit = gym.wrappers.common.TimeLimit = PatchedTimeLimit.__base__

TINY = "-n 32 --eval-freq -1 --seed 0 -params n_envs:2 n_steps:16"
RUN = "logs/cpo/DeclaredBoiler-v0_1"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, checks its exit status, and returns its output or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        capsys.readouterr()
        result, output = main(shlex.split(line)), capsys.readouterr()
        assert result == status, output.out + output.err
        return output.err if status == 2 else output.out

    return run


def load(number=1, name="DeclaredBoiler-v0"):
    return CPO.load(f"logs/cpo/{name}_{number}/{name}.zip")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("25", {"cost": Constraint(25)}),
        ("1e-3:average", {"cost": Constraint(0.001, "average")}),
        ("heat=40 crash=.05", {"heat": Constraint(40), "crash": Constraint(0.05)}),
        ("heat=-4, crash=inf", {"heat": Constraint(-4), "crash": Constraint(math.inf)}),
        ("a=.inf,b=0.5:probability", {"a": Constraint(math.inf), "b": Constraint(0.5, "probability")}),
        ("'a={limit: 2, default: 0},b=1'", {"a": Constraint(2, default=0), "b": Constraint(1)}),
        ("""'{"limit": 1e-1, "kind": "average"}'""", {"cost": Constraint(0.1, "average")}),
        ("""'{"a": 1, "b": {"limit": 2}}'""", {"a": Constraint(1), "b": Constraint(2)}),
    ],
)
def test_limits_on_the_command_line(words, expected):
    assert parse_cost_limit(read_limits(shlex.split(words))) == expected


@pytest.mark.parametrize(
    "words", ["0,5", "5%", "heat:40", "heat=", "nan", "5 10", "a=1 a=2", "2:probability", "1:mean"]
)
def test_bad_limits(words):
    with pytest.raises(ValueError, match="--cost-limit"):
        read_limits(words.split())


def test_overriding_some_limits_keeps_the_rest():
    old = {"heat": 5, "crash": Constraint(0.1, "probability")}
    assert parse_cost_limit(override_limits(old, {"crash": 0.2})) == {
        "heat": Constraint(5),
        "crash": Constraint(0.2, "probability"),
    }
    assert override_limits(25, {"hazards": 3}) == {"cost": 25, "hazards": 3}
    assert override_limits(25, {"hazards": 3}, replaces=True) == {"hazards": 3}
    assert override_limits(25, {"cost": 0}) == override_limits(25, 0) == 0
    assert override_limits(None, {}) is None


CLEAN = """\
Boiler-v0:
  n_envs: 2
  n_steps: 16
  n_timesteps: 32
  learning_rate: 0.001
  hold_limit: false
  env_kwargs: {heat: 0.002}
  cost_limit:
    heat: 0.004
    crash: .inf
"""
TYPED = {
    "exponents": CLEAN.replace("0.001", "1e-3")
    .replace("32", "3.2e1")
    .replace("0.002", "2e-3")
    .replace("0.004", "4E-3"),
    "quotes": CLEAN.replace("0.001", '"0.001"')
    .replace("16", "'16'")
    .replace("false", '"False"')
    .replace("0.004", "'4e-3'"),
    "inf": CLEAN.replace(".inf", "inf").replace(": 2\n", ": !!float 2\n"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
}


def test_files_as_people_type_them(command):
    files = [CLEAN.encode(), *(text.encode() for text in TYPED.values()), CLEAN.encode("utf-16")]
    for number, contents in enumerate(files, start=1):
        Path("settings.yml").write_bytes(contents)
        command("train --env Boiler-v0 -conf settings.yml --seed 0 --eval-freq -1")
        model = load(number, "Boiler-v0")
        assert (model.cost_limit, model.hold_limit) == ({"heat": 0.004, "crash": math.inf}, False)
        assert (model.lr_schedule(1), model.total_costs["heat"]) == (0.001, pytest.approx(32 * 0.002))
        assert th.equal(flat(model.policy), flat(load(1, "Boiler-v0").policy))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cost_limit", "cost_limits", "no hyperparameter 'cost_limits'. Did you mean 'cost_limit'?"),
        ("heat: 0.004", "haet: 0.004", "Did you mean 'heat'?"),
        ("0.001", "0,001", "learning_rate must be a number such as 0.001 or 1e-3, not '0,001'"),
        ("32", "1,000,000", "n_timesteps must be a whole number"),
        ("16", "16.5", "n_steps must be a whole number"),
        ("n_envs: 2", "n_envs: 0", "n_envs must be at least 1"),
        ("n_envs: 2", "seed: 2", "Set it with --seed"),
        ("n_envs: 2", "policy: mlppolicy", "policy must be one of ['MlpPolicy'"),
        ("n_envs: 2", "gamma: 2", "gamma must be"),
        ("n_envs: 2", "n_steps: 8", "n_steps is given twice"),
        ("false", "flase", "hold_limit must be true or false"),
        ("  n_steps", "\tn_steps", "line 3"),
        ("\n  ", "\n", "Indent each `key: value` under the environment's id"),
        ("Boiler-v0", "Boiler-v1", "no settings for Boiler-v0"),
        ("    heat: 0.004\n    crash: .inf\n", "", "cost_limit has no value"),
        (CLEAN, "", "holds no hyperparameters"),
    ],
)
def test_mistakes_in_a_file_are_named(command, old, new, message):
    Path("settings.yml").write_text(CLEAN.replace(old, new))
    error = command("train --env Boiler-v0 -conf settings.yml", status=2)
    assert message in error and "Traceback" not in error
    assert not list(Path().glob("logs/*/*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "--env sb3_cpo/PointCircle-v0"),
        ("train --env PointCircle-v0", "Did you mean 'sb3_cpo/PointCircle-v0'?"),
        ("train --env Mine-v0 --gym-packages mine", "neither installed nor in the current folder"),
        ("train --env Boiler-v0 --algo cop", "--algo must be one of"),
        ("train --env Boiler-v0", "it reports ['crash']"),
        ("train --env Boiler-v0 --cost-limit 25", "info['cost'] is missing"),
        ("train --env Boiler-v0 -conf absent.yml", "absent.yml"),
        ("train -i absent.zip", "absent.zip does not exist"),
        ("eval .", "is not a run folder"),
        ("enjoy", "Name a run folder"),
        ("plot . -o out.png", "no progress.csv"),
        ("sweep --env Boiler-v0 --cost-limit heat=1 crash=2", "with commas"),
    ],
)
def test_mistakes_in_a_command_are_named(command, line, message):
    error = command(line, status=2)
    assert message in error and "Traceback" not in error


def test_missing_extras_name_their_install_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "rl_zoo3", None)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[zoo,export]"' in command("export run -o policy.onnx", status=2)
    project = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    assert all(f"\n{extra} = [" in project for extra in extras.EXTRAS)


def test_packaged_budgets_are_those_of_the_benchmarks():
    from benchmarks.tasks import GROUPS

    entries = read_entries(PACKAGED)
    for task in [*GROUPS["built-in"].values(), *GROUPS["safety-gymnasium"].values()]:
        if not task.costs:
            assert entries[find_entry(entries, task.env_id)] == {"n_envs": task.n_envs, "n_timesteps": task.steps}
    assert all(find_entry(entries, env_id) for env_id in gym.registry if env_id.startswith(("Safety", "sb3_cpo/")))
    assert find_entry(entries, "CartPole-v1") is None


@pytest.mark.parametrize(("name", "policy"), [("DictBoiler-v0", "MultiInputPolicy"), ("ImageBoiler-v0", "CnnPolicy")])
def test_the_policy_suits_the_observations(command, name, policy):
    command(f"train --env {name} --cost-limit heat=4 {TINY}")
    assert type(load(1, name).policy).__name__ == policy
    command(f"eval logs/cpo/{name}_1 --episodes 4")


def test_six_value_step(command, monkeypatch):
    original = gym.spec("SixValues-v0")
    command(f"train --env SixValues-v0 --cost-limit 3 {TINY}")
    monkeypatch.setitem(gym.registry, original.id, original)  # As a new process would find it
    assert json.loads(command("eval logs/cpo/SixValues-v0_1 --json", status=1))["mean_costs"] == {"cost": 4}


def test_env_kwargs_of_a_file_reach_evaluation(command):
    Path("settings.yml").write_text("default:\n  env_kwargs: {heat: 3}")
    command(f"train --env DeclaredBoiler-v0 -conf settings.yml {TINY} --eval-freq 32")
    assert np.load(f"{RUN}/evaluations.npz")["costs/heat"].mean() == 12
    assert "heat: 12" in command(f"eval {RUN} --load-best --deterministic", status=1)
    assert json.loads(command(f"eval {RUN} --json --cost-limit heat=12"))["constraints"].keys() == {"heat", "crash"}


def test_eval_is_repeatable_and_samples_by_default(command):
    command(f"train --env DeclaredBoiler-v0 {TINY}")
    first, again, other, likeliest = (
        json.loads(command(f"eval {RUN} --json --episodes 8 {flags}"))
        for flags in ["", "", "--seed 1", "--deterministic"]
    )
    assert first == again != other
    assert first["reward_sem"] > 2 * likeliest["reward_sem"]
    fresh = json.loads(command(f"eval {RUN} --json --episodes 8 --deterministic --seed 1"))
    assert not set(fresh["episode_rewards"]) & set(likeliest["episode_rewards"])


def test_a_continued_run_keeps_its_limits_unless_given_others(command):
    command(f"train --env DeclaredBoiler-v0 --cost-limit heat=7 crash=0.5 {TINY}")
    command(f"train -i {RUN} -n 32")
    command(f"train -i {RUN} -n 32 --cost-limit crash=0.25")
    command(f"train -i {RUN} -n 32 --cost-limit crash=3:episode")
    assert [load(number).constraints for number in (2, 3, 4)] == [
        {"heat": Constraint(7), "crash": crash}
        for crash in (Constraint(0.5, "probability"), Constraint(0.25, "probability"), Constraint(3))
    ]
    assert (load(2)._n_updates, load(2).n_envs) == (2, 2)


def test_a_limit_on_a_new_cost_lifts_only_those_of_the_environment(command):
    command(f"train --env Boiler-v0 --env-kwargs \"cost_limit:{{'absent':1}}\" --cost-limit heat=3 {TINY}")
    run = "logs/cpo/Boiler-v0_1"
    assert json.loads(command(f"eval {run} --json --cost-limit crash=9", 1))["mean_costs"] == {"heat": 4, "crash": 2}
    command(f"train -i {run} -n 32 --cost-limit crash=9")
    Path("settings.yml").write_text("default: {cost_limit: {heat: 3}}")
    command(f"train --env Boiler-v0 -conf settings.yml --cost-limit crash=9 {TINY}")
    assert load(2, "Boiler-v0").cost_limit == load(3, "Boiler-v0").cost_limit == {"heat": 3, "crash": 9}


def test_discounted_limits_take_the_gamma_of_the_environment(command, monkeypatch):
    spec = EnvSpec("Table-v0", lambda: tabular.to_env(tabular.random_cmdp(3, 2, gamma=0.5, seed=0)))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    command(f"train --env Table-v0 {TINY}")
    assert load(1, "Table-v0").gamma == 0.5
    assert "-params gamma:0.5" in command(f"train --env Table-v0 {TINY} gamma:0.9", status=2)


def test_other_algorithms_log_costs_and_can_be_made_safe(command):
    command(f"train --algo ppo --env DeclaredBoiler-v0 --cost-limit heat=7 --env-kwargs heat:2 {TINY} batch_size:16")
    folder = "logs/ppo/DeclaredBoiler-v0_1"
    assert pd.read_csv(f"{folder}/progress.csv")["rollout/ep_cost_mean/heat"].tolist() == [8]
    assert "OVER the episode limit of 7" in command(f"eval {folder}", status=1)

    command(f"train -i {folder} {TINY} target_kl:1e-12")
    obs, model = np.array([[3, 90], [50, 1]], dtype=np.float32), load()
    expected = PPO.load(f"{folder}/DeclaredBoiler-v0.zip").predict(obs, deterministic=True)[0]
    np.testing.assert_allclose(model.predict(obs, deterministic=True)[0], expected, atol=1e-4)
    assert (model.constraints["heat"].limit, model.total_costs["heat"]) == (7, 2 * 32)
    assert "pass --algo cpo" in command(f"train --algo ppo -i {RUN}", status=2)


def test_penalty_trpo_has_the_parameters_of_cpo(command):
    train = f"train --algo penalty_trpo --env DeclaredBoiler-v0 {TINY}"
    command(f"{train} penalty:2 batch_size:1e1")
    model = PenaltyTRPO.load("logs/penalty_trpo/DeclaredBoiler-v0_1/DeclaredBoiler-v0.zip")
    assert (model.penalty, model.batch_size, model.constraints["heat"].limit) == (2, 10, 5)
    assert "Did you mean 'target_kl'?" in command(f"{train} targetkl:0.1", status=2)


def test_each_model_keeps_its_own_normalization(command):
    def count(path, best=False):
        return make_env(*find_model(Path(path), best), n_envs=1, seed=0).obs_rms.count

    command(f"train --env DeclaredBoiler-v0 {TINY} normalize:True -n 96 --eval-freq 64 --save-freq 40")
    checkpoint = f"{RUN}/rl_model_40_steps.zip"
    assert [count(checkpoint), count(RUN, best=True), count(RUN)] == pytest.approx([2 + 40, 2 + 64, 2 + 96], abs=0.01)

    Path("settings.yml").write_text("default: {}")  # It says nothing of normalization.
    command(f"train -i {checkpoint} -conf settings.yml {TINY}")
    assert count(f"{RUN[:-1]}2") == pytest.approx(2 + 40 + 2 + 32, abs=0.01)


def test_an_error_of_the_environment_leaves_the_model(command):
    error = command(f"train --env DeclaredBoiler-v0 --env-kwargs fail_at:40 {TINY} -n 1000", status=2)
    assert "Traceback" in error and "The boiler burst." in error
    assert load()._n_updates == 2


class Terminate(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 40:
            os.kill(os.getpid(), signal.SIGTERM)
        return True


def test_sigterm_saves(command):
    handler = signal.getsignal(signal.SIGTERM)
    output = command(f"train --env DeclaredBoiler-v0 {TINY} \"callback:'{__name__}.Terminate'\" -n 1000", status=143)
    assert f"-i {RUN}" in output
    assert load().num_timesteps == 40
    assert signal.getsignal(signal.SIGTERM) == handler


def test_ars_stops_too_and_its_evaluations_log_costs(command):
    callback = f"\"callback:'{__name__}.Terminate'\""
    command(f"train --algo ars --env DeclaredBoiler-v0 -n 1000 --eval-freq 32 -params {callback}", status=143)
    assert pd.read_csv("logs/ars/DeclaredBoiler-v0_1/progress.csv")["eval/mean_cost/heat"].dropna().tolist() == [4]
    assert ARS.load("logs/ars/DeclaredBoiler-v0_1/DeclaredBoiler-v0.zip").num_timesteps == 41


def test_progress_bar_shows_the_costs(command):
    assert "heat 4, within 5" in command(f"train --env DeclaredBoiler-v0 {TINY} -P --verbose 0")


def test_enjoy_an_environment_that_cannot_render(command):
    command(f"train --env DeclaredBoiler-v0 --cost-limit heat=2:average {TINY} --save-freq 16")
    output = command(f"enjoy {RUN} -n 4 --load-checkpoint 16")
    assert "rl_model_16_steps.zip" in output and "Episode heat: 1 (average limit 2)" in output
    assert "needs 'rgb_array'" in command(f"enjoy {RUN} --video clip.mp4", status=2)


def test_video(command):
    command(f"train --env sb3_cpo/PointGather-v0 {TINY}")
    command("enjoy logs/cpo/sb3_cpo-PointGather-v0_1 -n 5 --video clips/gather.mp4")
    frames = imageio.mimread("clips/gather.mp4")
    assert len(frames) == 6
    assert frames[0][-16:].std() > 20  # The caption


def test_export_includes_normalization_and_is_checked(command, monkeypatch):
    command(f"train --env DeclaredBoiler-v0 {TINY} normalize:True")
    command(f"export {RUN} -o policy.onnx")
    written = Path("policy.onnx").read_bytes()

    command(f"train --env DeclaredBoiler-v0 {TINY}")
    monkeypatch.setattr(export, "export_onnx", lambda model, path, *args: path.write_bytes(written))
    assert "Nothing was written" in command(f"export {RUN[:-1]}2 -o other.onnx", status=2)
    assert not Path("other.onnx").exists()


def test_runs_that_start_together_get_their_own_folders(command, monkeypatch):
    command(f"train --env DeclaredBoiler-v0 {TINY}")
    monkeypatch.setattr("rl_zoo3.exp_manager.get_latest_run_id", lambda *args: 0)  # As before the first made its own
    command(f"train --env DeclaredBoiler-v0 {TINY} --seed 1")
    assert (load(1).seed, load(2).seed) == (0, 1)


class Tempting(cli_envs.Boiler):
    """Each trial's environments earn more than the last one's, and every second trial's are too hot."""

    trial = 0

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return obs, float(self.trial), terminated, truncated, {**info, "heat": 2.0 * (self.trial % 2)}


class CountTrials(BaseCallback):
    def _on_training_start(self):
        Tempting.trial += 1

    def _on_step(self):
        return True


def test_a_trial_over_the_limit_never_wins(command, monkeypatch):
    monkeypatch.setattr(Tempting, "trial", 0)
    monkeypatch.setitem(gym.registry, "Tempting-v0", EnvSpec("Tempting-v0", Tempting, max_episode_steps=4))
    Path("settings.yml").write_text(f"default:\n  cost_limit: {{heat: 5}}\n  callback: {__name__}.CountTrials")
    study = "--env Tempting-v0 -conf settings.yml --storage study.log --study-name shared"
    tune = f"tune {study} -n 16 --eval-episodes 4 --no-optim-plots -params n_steps:16"
    assert "no trial ended clearly within the limits" in command(f"{tune} --n-trials 1", status=1)
    assert pd.read_csv(next(Path().rglob("report_*.csv")))["user_attrs_mean_reward"].tolist() == [4]
    assert not list(Path().rglob("best_*"))

    command(f"{tune} --n-trials 2")  # A second worker
    assert "is of Tempting-v0 heat=5, not Tempting-v0 heat=-1" in command(f"{tune} --cost-limit heat=-1", status=2)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    found = optuna.load_study(study_name="shared", storage=storage)
    assert [trial.user_attrs["mean_reward"] for trial in found.trials] == [4, 8, 12]
    assert (found.best_trial.number, found.best_value) == (1, 8)

    command(f"train --env Tempting-v0 -conf {next(Path().rglob('best_*.yml'))} -n 16")
    command(f"train {study} --trial-id 0 {TINY}")
    assert [load(number, "Tempting-v0").target_kl for number in (1, 2)] == [
        found.trials[number].params["target_kl"] for number in (1, 0)
    ]


class Streaky(cli_envs.Boiler):
    """Episodes of one step. Every fourth of the first 60 costs ``heat``, and then every second."""

    def step(self, action):
        obs, *_ = super().step(action)
        is_costly = self.steps % (2 if self.steps > 60 else 4) == 0
        return obs, 1.0, True, False, {"cost": self.heat * is_costly}


@pytest.mark.parametrize(("heat", "status"), [(3.9, 1), (1.8, 0)])
def test_a_lucky_streak_neither_wins_a_search_nor_passes_eval(command, monkeypatch, heat, status):
    """The true cost is half of ``heat``, and the first episodes show a quarter. The limit is 1."""
    monkeypatch.setitem(gym.registry, "Streaky-v0", EnvSpec("Streaky-v0", Streaky, kwargs={"heat": heat}))
    task = f"--env Streaky-v0 --cost-limit 1 {TINY}"
    command(f"tune {task} --n-trials 1 --no-optim-plots", status)
    command(f"train {task}")
    assert json.loads(command("eval logs/cpo/Streaky-v0_1 --json --episodes 100"))["n_episodes"] == 100
    assert json.loads(command("eval logs/cpo/Streaky-v0_1 --json", status))["n_episodes"] >= (200 if status else 100)


def test_a_trial_is_judged_after_its_last_update(command, monkeypatch):
    seen, evaluate = [], CostTrialCallback._evaluate
    monkeypatch.setattr(
        CostTrialCallback, "_evaluate", lambda self, n: seen.append(self.model._n_updates) or evaluate(self, n)
    )
    command(f"tune --env DeclaredBoiler-v0 {TINY} --n-trials 1 --no-optim-plots")
    assert seen == [0, 1]


def test_tuning_leaves_the_gamma_of_a_discounted_limit(command):
    command(f"tune --env Boiler-v0 --cost-limit heat=9:discounted {TINY} --n-trials 1 --no-optim-plots")
    best = read_entries(str(next(Path().rglob("best_*.yml"))))["Boiler-v0"]
    assert "target_kl" in best and "gamma" not in best


def test_sweep_skips_only_what_is_finished(command):
    sweep = "sweep --env DeclaredBoiler-v0 -conf settings.yml --n-jobs 1 --episodes 4 -n 16"
    Path("settings.yml").write_text("default: {n_steps: 16}")
    assert "0 finished, 1 to do" in command(f"{sweep} --seeds 0")
    assert "1 finished, 1 to do" in command(f"{sweep} --seeds 0 1")
    assert len(list(Path().rglob("*.zip"))) == 2

    Path("settings.yml").write_text("default: {n_steps: 16, env_kwargs: {heat: 2}}")
    assert "0 finished, 1 to do" in command(f"{sweep} --seeds 0")
    assert pd.read_csv("logs/sweep/results.csv")["mean_cost/heat"].tolist() == [8]


def test_a_failed_run_does_not_stop_a_sweep(command):
    error = command("sweep --env Boiler-v0 DeclaredBoiler-v0 --seeds 0 --n-jobs 1 -n 16 -params n_envs:1 n_steps:16", 2)
    assert "Failed: cpo on Boiler-v0" in error and "it reports ['crash']" in error
    assert pd.read_csv("logs/sweep/results.csv")["env"].tolist() == ["DeclaredBoiler-v0"]


def test_plot_bands_seeds_and_compares_settings(command):
    for flags in ["--seed 0", "--seed 1", "--cost-limit heat=9"]:
        command(f"train --env DeclaredBoiler-v0 {TINY} -n 64 {flags}")
    figure = plot_logs([read_log(path) for path in find_logs([Path("logs"), Path(RUN)])])
    returns, crash, heat = figure.axes
    seeds = [pd.read_csv(f"{RUN[:-1]}{number}/progress.csv")["rollout/ep_rew_mean"] for number in (1, 2)]
    np.testing.assert_allclose(returns.lines[0].get_xydata(), np.c_[[32, 64], np.mean(seeds, axis=0)])
    assert set(returns.collections[0].get_paths()[0].vertices[:, 1]) == set(np.ravel(seeds))
    assert [line.get_ydata()[0] for line in heat.lines] == [4, 5, 4, 9]
    assert [line.get_ydata()[0] for line in crash.lines] == [1, 1, 1]  # One line for the limit that they share
    assert crash.get_ylabel() == "crash, probability"
    labels = [text.get_text() for text in figure.subfigs[0].legends[0].get_texts()]
    assert labels == ["cpo, heat limit 5 (2 runs)", "cpo, heat limit 9", "limit"]


def test_plot_of_episodes_that_never_end(command):
    Path("progress.csv").write_text("time/total_timesteps,rollout/ep_cost_mean,rollout/cost_limit\n8,3,inf\n16,2,inf\n")
    returns, costs = plot_logs([read_log(Path("progress.csv"))]).axes
    assert [line.get_xydata().tolist() for line in [*returns.lines, *costs.lines]] == [[], [[8, 3], [16, 2]]]
    command("plot . -o curves.svg")


def test_the_manual(command):
    """Its commands parse, and its environment trains with its hyperparameter file."""
    page = (Path(__file__).parent.parent / "docs/command.md").read_text("utf-8")
    lines = re.findall(r"^sb3-cpo ([^#>\n]*)", page, re.MULTILINE)
    assert len({parse_arguments(shlex.split(line)).command for line in lines}) == 7
    for name, language in [("kart.py", "py"), ("kart.yml", "yaml")]:
        Path(name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    command(f"{next(line for line in lines if '--gym-packages kart' in line)} {TINY}")
    command(f"train --env Kart-v0 -conf kart.yml {TINY}")
    expected = {"heat": Constraint(40), "crash": Constraint(0.05, "probability")}
    assert load(1, "Kart-v0").constraints == load(2, "Kart-v0").constraints == expected


def test_names_in_pictures_stay_text(tmp_path):
    key = r"$\nonsense{$"
    results = [Result(key, "_a", 0, tmp_path, {key: str(limit)}, limit, {key: 1.0}, True) for limit in (8, 2)]
    figure = plot_results(results)
    figure.savefig(tmp_path / "results.png")  # As a formula, the key would raise.
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[2, 2], [8, 8]]
    assert figure.axes[1].get_ylabel() == key
