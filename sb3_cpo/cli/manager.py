"""The zoo's experiment manager, with regard to cost."""

import os
import shutil
import time
from functools import partial
from typing import Any
from unittest.mock import patch

import optuna
from optuna import create_study
from rl_zoo3 import exp_manager, get_latest_run_id
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, ProgressBarCallback

from sb3_cpo.callbacks import CostEvalCallback, CostLogCallback
from sb3_cpo.cli.callbacks import CSVCallback, SaveStatisticsCallback, StopOnSignalCallback
from sb3_cpo.cli.limits import ONLY_LOGGED, describe_limits
from sb3_cpo.cli.runs import PROGRESS
from sb3_cpo.cli.settings import SettingsManager
from sb3_cpo.cli.trials import CostTrialCallback, closest_trial, has_winner, sample_params
from sb3_cpo.constraints import DEFAULT_KEY
from sb3_cpo.progress import CostProgressBarCallback


class CostExperimentManager(SettingsManager):
    """An ``ExperimentManager`` that logs costs, and chooses best models and trials with regard to their limits."""

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.stop = StopOnSignalCallback()
        #: The study of a search, once that has begun.
        self.study: optuna.Study | None = None
        self._owns_folder = False

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        """Leave no folder behind when there will be no run: it would pass for the latest one."""
        if self.continue_training and self.optimize_hyperparameters:
            raise ValueError("Trials start from scratch, so a search cannot continue a model. Leave out -i.")
        result = None
        try:
            result = super().setup_experiment()
            return result
        finally:
            if result is None and self._owns_folder:
                shutil.rmtree(self.save_path)

    def create_log_folder(self) -> None:
        """Claim the folder, so that runs which start together do not write over each other."""
        number = get_latest_run_id(self.log_path, self.env_name)
        os.makedirs(self.log_path, exist_ok=True)
        while not self._owns_folder:
            try:
                os.mkdir(self.save_path)
                self._owns_folder = True
            except FileExistsError:
                number += 1
                self.save_path = os.path.join(self.log_path, f"{self.env_name}_{number}")
        self.params_path = os.path.join(self.save_path, self.env_name)
        super().create_log_folder()

    def create_callbacks(self) -> None:
        if self.n_evaluations and self.eval_freq > 0:
            self.eval_freq = max(self.eval_freq, self.n_timesteps // self.n_evaluations)
        bar = CostProgressBarCallback if self.is_ours else ProgressBarCallback
        with patch.object(exp_manager, "ProgressBarCallback", bar):
            super().create_callbacks()
        if self.optimize_hyperparameters:
            return
        if self.eval_freq > 0 and (self.is_ours or self.constraints):
            self.callbacks.append(self._with_regard_to_cost(self.callbacks.pop()))
        if self.save_freq > 0:
            self.callbacks.append(SaveStatisticsCallback(self.save_freq, self.params_path, "rl_model_{}_steps"))
        # ARS shows its callbacks no infos, so only its evaluations log costs.
        if not self.is_ours and self.algo != "ars" and (self.constraints or DEFAULT_KEY in self.first_step.info):
            self.callbacks.append(CostLogCallback(self.constraints or ONLY_LOGGED))
        self.callbacks += [CSVCallback(os.path.join(self.save_path, PROGRESS)), self.stop]

    def _with_regard_to_cost(self, by_reward: Any) -> EvalCallback:
        on_new_best = [by_reward.callback_on_new_best, SaveStatisticsCallback(1, self.params_path, "best_model")]
        return CostEvalCallback(
            by_reward.eval_env,
            callback_on_new_best=CallbackList(on_new_best),
            n_eval_episodes=self.n_eval_episodes,
            eval_freq=self.eval_freq,
            log_path=self.save_path,
            best_model_save_path=self.save_path,
            verbose=self.verbose,
            cost_limit=None if self.is_ours else self.cost_limit,
        )

    def learn(self, model: BaseAlgorithm) -> None:
        """Train until the end, Ctrl-C or SIGTERM. After an error, save the model before raising it."""
        with self.stop.listening():
            try:
                super().learn(model)
            except Exception:
                # Ctrl-C in a terminal also ends the workers of a SubprocVecEnv, and so breaks their pipes.
                if self.stop.signal is None:
                    self.save_trained_model(model)
                    raise

    def hyperparameters_optimization(self) -> None:
        with patch.object(optuna, "create_study", self._open_study):
            if self.is_ours or self.constraints:
                self._search_within_limits()
            else:
                super().hyperparameters_optimization()

    def _open_study(self, **options: Any) -> optuna.Study:
        """Refuse a stored study of another task, whose best trial could be over the present limits."""
        study = create_study(**options)
        task = f"{self.env_name.gym_id} {describe_limits(dict(sorted(self.constraints.items())))}".strip()
        if (stored := study.user_attrs.get("task", task)) != task:
            raise ValueError(f"The study {study.study_name} is of {stored}, not {task}. Give another --study-name.")
        study.set_user_attr("task", task)
        self.study = study
        return study

    def _search_within_limits(self) -> None:
        fixed = set(self.custom_hyperparams or ())
        if self.has_discounted_limit:
            fixed.add("gamma")  # It is part of what such a limit means.
        sampler = {self.algo: partial(sample_params, fixed=fixed)} if self.is_ours else {}
        callback = partial(CostTrialCallback, cost_limit=None if self.is_ours else self.cost_limit)
        with patch.object(exp_manager, "TrialEvalCallback", callback), patch.dict(HYPERPARAMS_SAMPLER, sampler):
            try:
                super().hyperparameters_optimization()
            except ValueError:  # The zoo asks for the best trial before it writes its report, and there may be none.
                if self.study is None or has_winner(self.study) or not (closest := closest_trial(self.study)):
                    raise
                path = os.path.join(self.log_path, f"report_{self.env_name}_{int(time.time())}.csv")
                self.study.trials_dataframe().to_csv(path)
                print(
                    f"None: no trial ended clearly within the limits {describe_limits(self.constraints)}. The closest "
                    f"had the costs {closest.user_attrs['mean_costs']}, with {closest.params}. Try more steps per "
                    f"trial (-n). All trials are in {path}."
                )
