"""Callbacks that treat cost as a figure beside reward."""

import dataclasses
import os
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    EvalCallback,
    StopTrainingOnNoModelImprovement,
)
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecMonitor,
    is_vecenv_wrapped,
    sync_envs_normalization,
    unwrap_vec_normalize,
)

from sb3_cpo.constraints import Constraint, CostLimit, kinds_of, parse_cost_limit
from sb3_cpo.costs import choose_constraints, log_name, make_room_in_log, read_costs
from sb3_cpo.evaluation import check_count, discount, evaluate_constraints, is_training_env
from sb3_cpo.report import ConstraintReport, double_episodes, is_undecided, rank_report, within_limits
from sb3_cpo.rollout.cost_log import add_costs, recent_costs, record_costs
from sb3_cpo.rollout.episodes import EpisodeAccounts

#: Fewer episodes can look steady while missing a large cost that is not even rare.
MIN_BEST_EPISODES = 20
#: The number of recent steps over which an off-policy algorithm's averages are logged.
AVERAGE_WINDOW = 4096
#: The most steps that wait to be booked while an off-policy algorithm's episodes do not end.
MAX_PENDING = 256


class CostEvalCallback(EvalCallback):
    """
    An ``EvalCallback`` whose best model has the highest return within every limit, or else the least violation.

    ``best_mean_reward`` is ``-inf`` until a model is within its limits, so that SB3's callbacks never stop training on
    the reward of one that is not. The first arguments are those of ``EvalCallback``.

    :param deterministic: Whether to take the most likely actions. The limits bind the policy that samples them.
    :param cost_limit: The limits, written as for ``CPO``. By default they are the model's at each evaluation or, if it
        has none, those that ``CPO`` would choose for ``eval_env``.
    :param max_eval_episodes: A model that looks like a new best plays more episodes, up to this many in all, until it
        is clear whether it keeps its limits.
    """

    def __init__(
        self,
        eval_env: gym.Env | VecEnv,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10000,
        log_path: str | None = None,
        best_model_save_path: str | None = None,
        deterministic: bool = False,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        cost_limit: CostLimit | None = None,
        max_eval_episodes: int = 100,
    ):
        check_count("n_eval_episodes", n_eval_episodes)
        check_count("max_eval_episodes", max_eval_episodes)
        if cost_limit is not None:
            parse_cost_limit(cost_limit)
        super().__init__(
            eval_env,
            callback_on_new_best,
            callback_after_eval,
            int(n_eval_episodes),
            eval_freq,
            log_path,
            best_model_save_path,
            deterministic,
            render,
            verbose,
            warn,
        )
        self.cost_limit = cost_limit
        self.max_eval_episodes = max_eval_episodes
        #: The latest evaluation, with any further episodes.
        self.last_report: ConstraintReport | None = None
        #: The best model's evaluation, under the latest limits.
        self.best_report: ConstraintReport | None = None
        self._history: list[ConstraintReport] = []

    def _init_callback(self) -> None:
        if is_training_env(self.model, self.eval_env):
            raise ValueError(
                "eval_env is the training environment. Evaluating would cut its episodes short and falsify their "
                "costs. Make a second environment for CostEvalCallback."
            )
        super()._init_callback()
        if self.warn and not (is_vecenv_wrapped(self.eval_env, VecMonitor) or self.eval_env.env_is_wrapped(Monitor)[0]):
            warnings.warn(
                "eval_env has no Monitor wrapper, so its returns include what other wrappers do to rewards.",
                stacklevel=2,
            )

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        self._sync_normalization()
        report = self._evaluate(self.n_eval_episodes)
        self.last_mean_reward = report.mean_reward
        self._follow_limits(report.constraints)
        self.last_report = self._confirm(report)
        self._write_evaluations(report)
        self._log(report)

        keep_going = True
        is_best = self.best_report is None or rank_report(self.last_report) > rank_report(self.best_report)
        if is_best:
            self._keep(self.last_report)
            keep_going = self.callback_on_new_best is None or self.callback_on_new_best.on_step()
        if is_best or self.best_mean_reward == -np.inf:
            self._restart_patience()
        return keep_going and self._on_event()

    def _sync_normalization(self) -> None:
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self.eval_env)
            normalizer = unwrap_vec_normalize(self.eval_env)
            assert normalizer is not None
            normalizer.training = False  # Statistics that drift would describe another policy than the one saved.

    def _evaluate(self, n_episodes: int) -> ConstraintReport:
        return evaluate_constraints(
            self.model, self.eval_env, n_episodes, self.deterministic, cost_limit=self.cost_limit, render=self.render
        )

    def _follow_limits(self, constraints: dict[str, Constraint]) -> None:
        """Judge the best model by the present limits, or forget it if its evaluation measured other costs."""
        if self.best_report is None or self.best_report.constraints == constraints:
            return
        is_comparable = kinds_of(self.best_report.constraints) == kinds_of(constraints)
        self._set_best(dataclasses.replace(self.best_report, constraints=constraints) if is_comparable else None)
        self._restart_patience()

    def _confirm(self, report: ConstraintReport) -> ConstraintReport:
        """Double the episodes for as long as the model looks like a new best and may only have been lucky."""

        def may_be_lucky(report: ConstraintReport) -> bool:
            return report.feasible and report.mean_reward > self.best_mean_reward and needs_confirming(report)

        return double_episodes(report, self._evaluate, may_be_lucky, self.max_eval_episodes)

    def _set_best(self, report: ConstraintReport | None) -> None:
        self.best_report = report
        self.best_mean_reward = report.mean_reward if report is not None and within_limits(report) else -np.inf

    def _keep(self, report: ConstraintReport) -> None:
        if self.best_model_save_path is not None:
            self.model.save(os.path.join(self.best_model_save_path, "best_model"))
        self._set_best(report)
        if self.verbose >= 1:
            print(
                "New best mean reward within the limits!"
                if within_limits(report)
                else "New best model: none is clearly within the limits yet, and this one comes closest."
            )

    def _restart_patience(self) -> None:
        """Tell ``StopTrainingOnNoModelImprovement``, which sees only rewards, not to count this evaluation."""
        for callback in _flatten(self.callback):
            if isinstance(callback, StopTrainingOnNoModelImprovement) and callback.n_calls >= callback.min_evals:
                callback.no_improvement_evals = -1  # It is about to add 1, or to start from 0.

    def _write_evaluations(self, report: ConstraintReport) -> None:
        """Write ``evaluations.npz``, with one row of ``n_eval_episodes`` per evaluation."""
        if self.log_path is None:
            return

        def row(episodes: np.ndarray) -> list[Any]:
            """An evaluation over steps has no episodes, so its mean fills the row."""
            size = self.n_eval_episodes
            return episodes.tolist() if len(episodes) == size else [float(episodes.mean())] * size

        self._history.append(report)
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(row(report.episode_rewards))
        self.evaluations_length.append(row(report.episode_lengths))
        arrays: dict[str, Any] = {
            "timesteps": self.evaluations_timesteps,
            "results": self.evaluations_results,
            "ep_lengths": self.evaluations_length,
        }
        if report.success_rate is not None:
            self.evaluations_successes.append(row(report.episode_successes))
        if self.evaluations_successes:
            arrays["successes"] = self.evaluations_successes
        for key in {key: None for past in self._history for key in past.constraints}:
            arrays[log_name("costs", key)] = [
                row(past.episode_costs.get(key, np.array([np.nan]))) for past in self._history
            ]
            arrays[log_name("cost_limit", key)] = [
                past.constraints[key].limit if key in past.constraints else np.nan for past in self._history
            ]
        np.savez(self.log_path, **arrays)

    def _log(self, report: ConstraintReport) -> None:
        if self.verbose >= 1:
            print(f"Eval num_timesteps={self.num_timesteps}, {self.last_report}")
        make_room_in_log(self.logger, report.constraints)
        self.logger.record("eval/mean_reward", report.mean_reward)
        self.logger.record("eval/mean_ep_length", float(report.episode_lengths.mean()))
        if report.success_rate is not None:
            self.logger.record("eval/success_rate", report.success_rate)
        for key, constraint in report.constraints.items():
            self.logger.record(log_name("eval/mean_cost", key), report.mean_costs[key])
            self.logger.record(log_name("eval/cost_limit", key), constraint.limit)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)


def needs_confirming(report: ConstraintReport) -> bool:
    """Whether a report has limits, and too few episodes to tell whether they are kept."""
    is_limited = any(constraint.limit < np.inf for constraint in report.constraints.values())
    return is_limited and (report.n_episodes < MIN_BEST_EPISODES or is_undecided(report))


def _flatten(callback: BaseCallback | None) -> Iterator[BaseCallback | None]:
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _flatten(child)
    else:
        yield callback


class CostLogCallback(BaseCallback):
    """
    Log ``rollout/ep_cost_mean``, ``rollout/cost_limit`` and ``rollout/total_cost`` for any algorithm, as ``CPO`` does.

    It constrains nothing, and leaves alone a model that logs its own costs.

    :param cost_limit: The costs and their limits, written as for ``CPO``. By default they are those that ``CPO`` would
        choose for the environment.
    """

    def __init__(self, cost_limit: CostLimit | None = None):
        super().__init__()
        if cost_limit is not None:
            parse_cost_limit(cost_limit)
        self.cost_limit = cost_limit
        self.constraints: dict[str, Constraint] = {}
        #: Each cost's raw sum over every step of training.
        self.total_costs: dict[str, float] = {}
        self._accounts: EpisodeAccounts | None = None
        self._last_obs: Any = None
        self._pending: list[tuple[list[list[float]], list[bool]]] = []
        self._recent_costs: dict[str, float] = {}

    def _init_callback(self) -> None:
        if not isinstance(self.model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise TypeError(
                f"{type(self.model).__name__} shows its callbacks no infos, so CostLogCallback cannot read its costs. "
                "CostEvalCallback logs those of its evaluations."
            )

    def _on_training_start(self) -> None:
        self._is_idle = hasattr(self.model, "constraints")
        self._is_on_policy = isinstance(self.model, OnPolicyAlgorithm)
        if self.model.num_timesteps == 0:
            self.total_costs = {}
        if self.model._last_obs is not self._last_obs:
            self._accounts, self._pending, self._recent_costs = None, [], {}

    def _start_accounts(self) -> None:
        env = self.training_env
        self.constraints = choose_constraints(self.cost_limit, env, self.locals["infos"])
        gamma = discount(self.model, env, self.constraints, self.cost_limit)
        self._accounts = EpisodeAccounts(self.constraints.values(), env.num_envs, gamma)
        self._episode_costs: deque[np.ndarray] = deque(maxlen=self.model._stats_window_size)
        self._step_costs = np.zeros((0, env.num_envs, len(self.constraints)))
        # In a run that goes on, the first episodes may have begun unseen.
        self._is_whole = np.full(env.num_envs, self.num_timesteps == env.num_envs)

    def _on_step(self) -> bool:
        if self._is_idle:
            return True
        if self._accounts is None:
            self._start_accounts()
        dones = self.locals["dones"].tolist()
        self._pending.append((read_costs(self.locals["infos"], self.constraints, self.num_timesteps), dones))
        # An off-policy algorithm writes its log when an episode ends.
        if not self._is_on_policy and (True in dones or len(self._pending) >= MAX_PENDING):
            self._book()
            self._record()
        return True

    def _on_rollout_end(self) -> None:
        if self._is_on_policy:
            self._book()
        self._record()

    def _on_training_end(self) -> None:
        self._book()
        self._record()
        self._last_obs = self.model._last_obs

    def _book(self) -> None:
        """Enter the pending steps in the accounts."""
        if not self._pending:
            return
        assert self._accounts is not None
        costs, dones = (np.array(part) for part in zip(*self._pending, strict=True))
        self._pending = []
        ledger = self._accounts.book(costs, dones)
        self._episode_costs.extend(ledger.totals[dones & (self._is_whole | (dones.cumsum(axis=0) > 1))])
        self._is_whole |= dones.any(axis=0)
        window = len(costs) if self._is_on_policy else max(len(costs), AVERAGE_WINDOW // costs.shape[1])
        self._step_costs = np.concatenate([self._step_costs, costs])[-window:]
        self.total_costs = add_costs(self.total_costs, self.constraints, costs)
        self._recent_costs = recent_costs(self.constraints, self._step_costs, self._episode_costs)

    def _record(self) -> None:
        if self.total_costs:
            record_costs(self.logger, self.constraints, self.total_costs, self._recent_costs)
