"""The zoo's experiment manager, with limits."""

import os
import shutil
from collections import OrderedDict
from functools import partial
from pathlib import Path
from pprint import pprint
from typing import Any
from unittest.mock import patch

import optuna
from rl_zoo3 import ALGOS, exp_manager, get_latest_run_id, get_wrapper_class
from rl_zoo3.callbacks import SaveVecNormalizeCallback
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_cpo.callbacks import CostEvalCallback, CostLogCallback
from sb3_cpo.cli.callbacks import CSVCallback, StopOnSignalCallback
from sb3_cpo.cli.environments import FirstStep, adapt_six_value_step, take_first_step
from sb3_cpo.cli.hyperparams import PACKAGED, check_hyperparams, find_entry, read_entries
from sb3_cpo.cli.limits import ONLY_LOGGED, as_cost_limit, describe_limits, override_limits
from sb3_cpo.cli.runs import BEST_STATISTICS, PROGRESS, Run
from sb3_cpo.cli.trials import CostTrialCallback, closest_trial, has_winner, sample_params
from sb3_cpo.cli.zoo import ALGORITHMS
from sb3_cpo.constraints import DEFAULT_KEY, Constraint, CostLimit, parse_cost_limit
from sb3_cpo.costs import infer_cost_limit, read_costs

#: The settings that say what the task is, whichever algorithm learns it.
_TASK_KEYS = ("cost_limit", "env_kwargs", "env_wrapper", "frame_stack", "normalize", "vec_env_wrapper")


class CostExperimentManager(ExperimentManager):
    """
    An ``ExperimentManager`` that logs costs, and chooses best models and trials with regard to their limits.

    :param cost_limit: Limits that override those of the hyperparameters, of a continued model and of the environment.
    """

    def __init__(self, *args: Any, cost_limit: CostLimit | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.is_ours = self.algo in ALGORITHMS
        self.has_own_config = bool(kwargs.get("config"))
        self.cost_limit = cost_limit
        self.earlier_run = Run.find(Path(self.trained_agent).parent) if self.continue_training else None
        self.stop = StopOnSignalCallback()
        self.study: optuna.Study | None = None

    @property
    def constraints(self) -> dict[str, Constraint]:
        return {} if self.cost_limit is None else parse_cost_limit(self.cost_limit)

    @property
    def _starts_from_other_algo(self) -> bool:
        return self.earlier_run is not None and self.earlier_run.algo != self.algo

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Gather the settings, check them, and add those that follow from the environment."""
        trial = {}
        if self.trial_id is not None:
            if not (self.storage and self.study_name):
                raise ValueError("--trial-id needs the --storage and --study-name of its study.")
            trial = self.load_trial(self.storage, self.study_name, self.trial_id)
        layers = [self._read_entry(), trial, self.custom_hyperparams or {}]
        layers = [check_hyperparams(layer, ALGOS[self.algo]) for layer in layers]
        limits = [layer.pop("cost_limit", None) for layer in layers]
        hyperparams = {"n_timesteps": self._packaged_entry()["n_timesteps"], **layers[0], **layers[1], **layers[2]}

        self._choose_env_kwargs(hyperparams)
        adapt_six_value_step(self.env_name.gym_id, self.env_kwargs)
        self.first_step = take_first_step(self.env_name.gym_id, self.env_kwargs, get_wrapper_class(hyperparams))
        memory = "Lstm" if self.algo == "ppo_lstm" else ""
        hyperparams.setdefault("policy", f"{self.first_step.policy_prefix}{memory}Policy")
        self._choose_limits(limits, None if "vec_env_wrapper" in hyperparams else self.first_step)
        if self.cost_limit is not None:
            hyperparams["cost_limit"] = self.cost_limit

        self.saved_hyperparams = dict(sorted(hyperparams.items()))
        pprint(self.saved_hyperparams)
        return hyperparams, OrderedDict(self.saved_hyperparams)

    def _packaged_entry(self) -> dict[str, Any]:
        entries = read_entries(PACKAGED)
        return entries[find_entry(entries, self.env_name.gym_id) or "default"]

    def _read_entry(self) -> dict[str, Any]:
        """The user's file, or else the settings of the run that is continued, or else the defaults."""
        earlier = self.earlier_run
        if self.has_own_config:
            return self._read_file()
        if earlier is None or earlier.env_id != self.env_name.gym_id:
            return self._default_entry()
        print(f"Using the settings of {earlier.folder}")
        config = {**earlier.config, "env_kwargs": earlier.env_kwargs}
        if self._starts_from_other_algo:
            return self._default_entry() | {key: config[key] for key in _TASK_KEYS if key in config}
        if self.is_ours:
            config.pop("cost_limit", None)  # The model has the last word, since a callback may have changed it.
        return config

    def _default_entry(self) -> dict[str, Any]:
        if self.is_ours:
            return self._packaged_entry()
        entry = self._read_file()
        if entry == read_entries(self.config).get("default"):
            # The zoo's fallback has MlpPolicy, whatever the observations. Our tasks get one budget for all algorithms.
            entry = {key: value for key, value in entry.items() if (key, value) != ("policy", "MlpPolicy")}
            if find_entry(read_entries(PACKAGED), self.env_name.gym_id):
                del entry["n_timesteps"]
        return entry

    def _read_file(self) -> dict[str, Any]:
        entries, env_id = read_entries(self.config), self.env_name.gym_id
        name = find_entry(entries, env_id) or ("atari" if self._is_atari and "atari" in entries else "default")
        if name not in entries:
            raise ValueError(f"{self.config} has no settings for {env_id} and no `default`, only for {list(entries)}.")
        print(f"Using the settings for {name} in {self.config}")
        return dict(entries[name])

    def _choose_env_kwargs(self, hyperparams: dict[str, Any]) -> None:
        """As in the zoo, the flag replaces the file's. Unlike there, the file's reach evaluation too."""
        in_file = hyperparams.pop("env_kwargs", None) or {}
        if not isinstance(in_file, dict):
            raise ValueError(f"env_kwargs must be `name: value` lines or {{name: value}}, not {in_file!r}.")
        self.env_kwargs = self.env_kwargs or in_file
        self.eval_env_kwargs = self.eval_env_kwargs or self.env_kwargs
        if self.env_kwargs:
            hyperparams["env_kwargs"] = self.env_kwargs

    def _choose_limits(self, in_hyperparams: list[CostLimit | None], first_step: FirstStep | None) -> None:
        """:param first_step: To refuse a missing cost now, unless a wrapper of the ``VecEnv`` may still add it."""
        cost_limit = None
        if self.continue_training and self.is_ours and not self._starts_from_other_algo:
            cost_limit = ALGORITHMS[self.algo].load(self.trained_agent, device="cpu").cost_limit
        if cost_limit is None:
            cost_limit = self.first_step.metadata.get("cost_limit")
        for override in [*in_hyperparams, self.cost_limit]:
            cost_limit = override_limits(cost_limit, override)
        if cost_limit is None and self.is_ours and first_step:
            cost_limit = infer_cost_limit([first_step.info])
        self.cost_limit = cost_limit
        if self.constraints:
            if first_step:
                read_costs([first_step.info], self.constraints, step=1)
            effect = "" if self.is_ours else f" ({self.algo} does not train under them)"
            print(f"Limits: {describe_limits(self.constraints)}{effect}")

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        if not self.is_ours:
            hyperparams.pop("cost_limit", None)
        return super()._preprocess_hyperparams(hyperparams)

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        if "cost_limit" in hyperparams:
            hyperparams["cost_limit"] = as_cost_limit(self.constraints)
        if not self._starts_from_other_algo:
            return super()._load_pretrained_agent(hyperparams, env)
        assert self.earlier_run is not None
        if not self.is_ours or self.earlier_run.algo in ALGORITHMS:
            algo = self.earlier_run.algo
            raise ValueError(f"{self.trained_agent} is a model of {algo}. To continue it, pass --algo {algo}.")
        print(f"Starting {self.algo} from the policy of {self.trained_agent}")
        del hyperparams["policy"]
        options: dict[str, Any] = {"seed": self.seed, "verbose": self.verbose, "device": self.device}
        return ALGORITHMS[self.algo].from_pretrained(
            self.trained_agent, env, tensorboard_log=self.tensorboard_log, **options, **hyperparams
        )

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        """Leave no folder behind when there will be no run: it would pass for the latest one."""
        if self.continue_training and self.optimize_hyperparameters:
            raise ValueError("Trials start from scratch, so a search cannot continue a model. Leave out -i.")
        self._owns_folder, result = False, None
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
        super().create_callbacks()
        if self.optimize_hyperparameters:
            return
        if self.eval_freq > 0 and (self.is_ours or self.constraints):
            self.callbacks.append(self._with_regard_to_cost(self.callbacks.pop()))
        if not self.is_ours and (self.constraints or DEFAULT_KEY in self.first_step.info):
            self.callbacks.append(CostLogCallback(self.constraints or ONLY_LOGGED))
        self.callbacks += [CSVCallback(os.path.join(self.save_path, PROGRESS)), self.stop]

    def _with_regard_to_cost(self, by_reward: Any) -> EvalCallback:
        on_new_best = [by_reward.callback_on_new_best]
        if self.normalize:
            # The zoo's own copy is overwritten when training ends.
            on_new_best.append(SaveVecNormalizeCallback(1, os.path.join(self.params_path, BEST_STATISTICS)))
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

    def objective(self, trial: optuna.Trial) -> float:
        """The return of a trial. One that ends over a limit counts as pruned, so that nothing can pick it."""
        self.study = trial.study
        reward = super().objective(trial)
        if not trial.user_attrs.get("feasible", True):
            raise optuna.TrialPruned("It ended over a limit.")
        return reward

    def hyperparameters_optimization(self) -> None:
        if not (self.is_ours or self.constraints):
            return super().hyperparameters_optimization()
        fixed = set(self.custom_hyperparams or ())
        if any(constraint.kind == "discounted" for constraint in self.constraints.values()):
            fixed.add("gamma")  # It is part of what such a limit means.
        sampler = {self.algo: partial(sample_params, fixed=fixed)} if self.is_ours else {}
        callback = partial(CostTrialCallback, cost_limit=None if self.is_ours else self.cost_limit)
        with patch.object(exp_manager, "TrialEvalCallback", callback), patch.dict(HYPERPARAMS_SAMPLER, sampler):
            try:
                super().hyperparameters_optimization()
            except ValueError:  # The zoo asks for the best trial, and there may be none.
                if self.study is None or has_winner(self.study) or not (closest := closest_trial(self.study)):
                    raise
                print(
                    f"None: no trial ended within the limits {describe_limits(self.constraints)}. The closest had the "
                    f"costs {closest.user_attrs['mean_costs']}, with {closest.params}. Try more steps per trial (-n)."
                )
