"""An experiment's settings, from files, flags, an earlier run and the environment."""

from collections import OrderedDict
from pathlib import Path
from pprint import pprint
from typing import Any

from rl_zoo3 import ALGOS, get_wrapper_class
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_cpo.cli.environments import FirstStep, adapt_six_value_step, take_first_step
from sb3_cpo.cli.hyperparams import PACKAGED, check_hyperparams, find_entry, read_entries
from sb3_cpo.cli.limits import as_cost_limit, describe_limits, override_limits
from sb3_cpo.cli.runs import STATISTICS, Run
from sb3_cpo.cli.zoo import ALGORITHMS
from sb3_cpo.constraints import Constraint, CostLimit, parse_cost_limit
from sb3_cpo.costs import infer_cost_limit, read_costs

#: The settings that say what the task is, whichever algorithm learns it.
_TASK_KEYS = ("cost_limit", "env_kwargs", "env_wrapper", "frame_stack", "normalize", "vec_env_wrapper")


class SettingsManager(ExperimentManager):
    """
    The part of the manager that decides what is trained: the hyperparameters, the limits and the model to start from.

    :param cost_limit: Limits that override those of the hyperparameters, of a continued model and of the environment.
    """

    def __init__(self, *args: Any, cost_limit: CostLimit | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.is_ours = self.algo in ALGORITHMS
        self.has_own_config = bool(kwargs.get("config"))
        self.cost_limit = cost_limit
        self.earlier_run = Run.find(Path(self.trained_agent).parent) if self.continue_training else None

    @property
    def constraints(self) -> dict[str, Constraint]:
        return {} if self.cost_limit is None else parse_cost_limit(self.cost_limit)

    @property
    def has_discounted_limit(self) -> bool:
        return any(constraint.kind == "discounted" for constraint in self.constraints.values())

    @property
    def _starts_from_other_algo(self) -> bool:
        return self.earlier_run is not None and self.earlier_run.algo != self.algo

    @property
    def _stays_on_its_task(self) -> bool:
        return self.earlier_run is None or self.earlier_run.env_id == self.env_name.gym_id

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
        self._choose_gamma(hyperparams)
        if self.earlier_run and (normalize := self.earlier_run.config.get("normalize")):
            hyperparams["normalize"] = hyperparams.get("normalize") or normalize  # The model's inputs are scaled by it.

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
        if earlier is None or not self._stays_on_its_task:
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
        is_default = cost_limit is None or not self._stays_on_its_task
        if cost_limit is None:
            cost_limit = self.first_step.metadata.get("cost_limit")
        for override in [*in_hyperparams, self.cost_limit]:
            cost_limit = override_limits(cost_limit, override, replaces=is_default)
            is_default = is_default and override in (None, {})
        if cost_limit is None and self.is_ours and first_step:
            cost_limit = infer_cost_limit([first_step.info])
        self.cost_limit = cost_limit
        if self.constraints:
            if first_step:
                read_costs([first_step.info], self.constraints, step=1)
            effect = "" if self.algo == "cpo" else f" ({self.algo} does not train under them)"
            print(f"Limits: {describe_limits(self.constraints)}{effect}")

    def _choose_gamma(self, hyperparams: dict[str, Any]) -> None:
        """An environment that declares its discount has said what its discounted limits mean."""
        declared = self.first_step.metadata.get("gamma")
        if declared is not None and self.has_discounted_limit and hyperparams.setdefault("gamma", declared) != declared:
            raise ValueError(
                f"The limits of {self.env_name.gym_id} are on sums discounted by {declared}, but gamma is "
                f"{hyperparams['gamma']}. Pass -params gamma:{declared}."
            )

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Continue a model with its own statistics. The zoo takes those of the run's last model."""
        env = super()._maybe_normalize(env, eval_env)
        if self.earlier_run and self.earlier_run.config.get("normalize"):
            assert isinstance(env, VecNormalize)
            path = self.earlier_run.statistics_folder(Path(self.trained_agent)) / STATISTICS
            env = VecNormalize.load(str(path), env.venv)
            env.training, env.norm_reward = not eval_env, env.norm_reward and not eval_env
        return env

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
