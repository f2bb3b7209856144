"""The search space, and how a trial is judged."""

import math
from collections.abc import Collection
from typing import Any

import optuna
from stable_baselines3.common.vec_env import VecEnv

from sb3_cpo.callbacks import CostEvalCallback, needs_confirming
from sb3_cpo.cli.evaluate import MAX_STEPS
from sb3_cpo.report import ConstraintReport, double_episodes, within_limits

#: A score below any return.
OVER_A_LIMIT = -1e12


def sample_params(
    trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict, fixed: Collection[str] = ()
) -> dict[str, Any]:
    """
    Draw hyperparameters from ranges around the defaults. The first arguments are those of the zoo's samplers.

    :param fixed: The names to leave out of the search.
    """
    space = {
        "n_steps": lambda name: trial.suggest_int(name, max(1024 // n_envs, 8), max(16384 // n_envs, 32), log=True),
        "target_kl": lambda name: trial.suggest_float(name, 0.005, 0.08, log=True),
        "learning_rate": lambda name: trial.suggest_float(name, 3e-4, 1e-2, log=True),
        "gamma": lambda name: trial.suggest_categorical(name, [0.9, 0.95, 0.98, 0.99, 0.995]),
        "gae_lambda": lambda name: trial.suggest_float(name, 0.9, 0.99),
        "cost_gae_lambda": lambda name: trial.suggest_float(name, 0.7, 0.99),
        "cg_damping": lambda name: trial.suggest_float(name, 0.01, 0.2, log=True),
        "n_critic_updates": lambda name: trial.suggest_int(name, 2, 10, log=True),
    }
    return {name: suggest(name) for name, suggest in space.items() if name not in fixed}


def score(report: ConstraintReport) -> float:
    """The return or, over a limit, a score that falls with the excess. Pruners compare these."""
    if report.feasible:
        return report.mean_reward
    pairs = [(report.mean_costs[key], constraint.limit) for key, constraint in report.constraints.items()]
    return OVER_A_LIMIT * (1 + sum((cost - limit) / (abs(limit) or 1) for cost, limit in pairs if cost > limit))


class CostTrialCallback(CostEvalCallback):
    """
    The zoo's ``TrialEvalCallback``, with regard to cost. It keeps the last evaluation in the trial's ``user_attrs``.

    :param deterministic: Unused: the limits bind the policy that samples its actions.
    """

    def __init__(self, eval_env: VecEnv, trial: optuna.Trial, deterministic: bool, **kwargs: Any):
        super().__init__(eval_env, verbose=0, **kwargs)
        self.trial = trial
        self.is_pruned = False

    def _on_step(self) -> bool:
        previous = self.last_report
        super()._on_step()
        if (report := self.last_report) is not None and report is not previous:
            self._tell(report, self.n_calls // self.eval_freq)
            self.is_pruned = self.trial.should_prune()
        return not self.is_pruned

    def _on_training_end(self) -> None:
        """
        Judge the last model. A trial that counts as pruned cannot win.

        The best of many returns tends to belong to a trial that is over its limit and was lucky. So one that would
        lead the study must show that it is within, and may play as many steps as it trained for to do so.
        """
        if self.is_pruned:
            return
        lead = self.trial.study.best_value if has_winner(self.trial.study) else -math.inf

        def may_be_lucky(report: ConstraintReport) -> bool:
            return report.mean_reward >= lead and needs_confirming(report)

        self._sync_normalization()
        report = self._evaluate(self.n_eval_episodes)
        max_episodes = max(self.model.num_timesteps, MAX_STEPS) * report.n_episodes // report.n_steps
        report = double_episodes(report, self._evaluate, may_be_lucky, max_episodes)
        self._tell(report, self.n_calls // self.eval_freq + 1)
        self.is_pruned = not (within_limits(report) if report.mean_reward >= lead else report.feasible)

    def _tell(self, report: ConstraintReport, step: int) -> None:
        self.last_mean_reward = report.mean_reward
        for name in ("mean_reward", "mean_costs", "feasible", "verdicts", "n_episodes"):
            self.trial.set_user_attr(name, getattr(report, name))
        self.trial.report(score(report), step)


def has_winner(study: optuna.Study) -> bool:
    """Whether any trial ran to its end within the limits."""
    return bool(study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE]))


def closest_trial(study: optuna.Study) -> optuna.trial.FrozenTrial | None:
    """The trial whose last evaluation scored highest, if any had one."""
    evaluated = [trial for trial in study.trials if trial.last_step is not None]
    return max(evaluated, key=lambda trial: trial.intermediate_values[max(trial.intermediate_values)], default=None)
