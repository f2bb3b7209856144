"""Starting from the policy of a trained PPO, TRPO or other actor-critic model."""

import os
from collections.abc import Mapping
from io import IOBase
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from sb3_cpo.settings import is_supported_policy
from sb3_cpo.zip_format import ZipPath, read_model

Algorithm = TypeVar("Algorithm", bound=OnPolicyAlgorithm)

#: SB3's policies give way to ours, which compute the same and let the critic train a features extractor of its own.
_ALIASES = {
    ActorCriticPolicy: "MlpPolicy",
    ActorCriticCnnPolicy: "CnnPolicy",
    MultiInputActorCriticPolicy: "MultiInputPolicy",
}
#: The policy's keywords that may differ from the pretrained one's.
_OPTIMIZER = ("optimizer_class", "optimizer_kwargs")
#: Attributes that are of no use here, and whose pickles may need another version of Python.
_SCHEDULES = ("learning_rate", "lr_schedule", "clip_range", "clip_range_vf")


def start_from(
    algorithm: type[Algorithm], source: BaseAlgorithm | ZipPath, env: GymEnv | str, settings: Mapping[str, Any]
) -> Algorithm:
    """Build a model with the actor and the critic of ``source``. See ``from_pretrained``."""
    old, weights = _read(source)
    verbose = settings.get("verbose", 0)
    vec_env = algorithm._wrap_env(maybe_make_env(env, verbose), verbose)
    normalizer = unwrap_vec_normalize(vec_env)
    _check_normalization(old, normalizer)
    check_for_correct_spaces(vec_env, old["observation_space"], old["action_space"])

    inherited = {name: old[name] for name in ("gamma", "sde_sample_freq")}
    model = algorithm(env=vec_env, **{**inherited, **settings, **_policy_settings(old, settings)})
    model.policy.load_state_dict(weights)
    if scaler := getattr(model, "observation_scaler", None):
        scaler.keep_weights()
    with th.no_grad():
        for parameter in model.policy.value_net.parameters():
            parameter.mul_(_change_of_reward_units(old.get("_vec_normalize_env"), normalizer))
    if model.use_sde:
        model.policy.reset_noise()
    return model


def _read(source: BaseAlgorithm | ZipPath) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The source's attributes, and its policy's weights."""
    old: Any
    weights: Any
    if isinstance(source, BaseAlgorithm):
        old, weights = vars(source), source.get_parameters()["policy"]
    elif isinstance(source, str | os.PathLike | IOBase):
        file = read_model(source).open()
        old, parameters, _ = load_from_zip_file(file, custom_objects=dict.fromkeys(_SCHEDULES), device="cpu")
        weights = parameters["policy"]
    else:
        raise TypeError(f"from_pretrained takes a model or the path of its zip, not a {type(source).__name__}.")
    if not is_supported_policy(old.get("policy_class")) or "n_steps" not in old:
        raise ValueError(
            "from_pretrained needs a model with an ActorCriticPolicy that is not recurrent, as PPO, TRPO and A2C "
            f"have, but this one has {old.get('policy_class')}."
        )
    return old, weights


def _policy_settings(old: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that build the same policy again."""
    policy = _ALIASES.get(old["policy_class"], old["policy_class"])
    kept, given = dict(old["policy_kwargs"]), settings.get("policy_kwargs") or {}
    changed = [name for name in given if name not in _OPTIMIZER and given[name] != kept.get(name)]
    fixed = {"policy": policy, "use_sde": old["use_sde"]}
    changed += [name for name, value in fixed.items() if settings.get(name, value) != value]
    if changed:
        raise ValueError(f"{changed} would change the pretrained policy. Leave that out: it is taken from the model.")
    if isinstance(policy, str):
        kept = {name: value for name, value in kept.items() if name not in (*_OPTIMIZER, "share_features_extractor")}
        kept.setdefault("log_std_init", 0.0)  # SB3's, which the noise fades from.
    return {**fixed, "policy_kwargs": {**kept, **given}}


def _check_normalization(old: Mapping[str, Any], new: VecNormalize | None) -> None:
    """Refuse an environment that would show the policy its observations in other units than it was trained on."""
    known = old.get("_vec_normalize_env")
    if known is not None:
        was_normalized, matches = known.norm_obs, _normalize_alike(known, new)
    elif old.get("_last_original_obs") is not None:
        # That is the only trace of VecNormalize in a zip, so it is only clear that fresh statistics are wrong.
        was_normalized = True
        matches = new is not None and all(rms.count >= old["n_steps"] for rms in _statistics(new).values())
    else:
        was_normalized, matches = False, not (_statistics(new) and old["num_timesteps"])
    if matches:
        return
    if was_normalized:
        raise ValueError(
            "The pretrained model was trained under VecNormalize, and env does not have its statistics, which are "
            "not part of a model. Pass VecNormalize.load(path, env), with the file that "
            "old_model.get_vec_normalize_env().save(path) writes."
        )
    raise ValueError(
        "The pretrained model was trained on raw observations, but env normalizes them. "
        "Remove VecNormalize, or give it norm_obs=False."
    )


def _statistics(normalizer: VecNormalize | None) -> dict[str, RunningMeanStd]:
    """The statistics in use for each part of an observation."""
    if normalizer is None or not normalizer.norm_obs:
        return {}
    return normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}


def _normalize_alike(old: VecNormalize, new: VecNormalize | None) -> bool:
    """Whether both scale observations the same way, but for the drift of a few more steps."""
    before, after = _statistics(old), _statistics(new)
    return before.keys() == after.keys() and all(
        old.clip_obs == getattr(new, "clip_obs", None)
        and rms.mean.shape == after[key].mean.shape
        and np.allclose(after[key].mean, rms.mean, rtol=0, atol=0.05 * np.sqrt(rms.var + old.epsilon))
        and np.allclose(after[key].var, rms.var, rtol=0.1, atol=old.epsilon)
        for key, rms in before.items()
    )


def _change_of_reward_units(old: VecNormalize | None, new: VecNormalize | None) -> float:
    """The factor from the old critic's values to those of the new environment's rewards."""

    def unit(normalizer: VecNormalize | None) -> float:
        # The variance stays at 1 in a VecNormalize that has never scaled rewards.
        return 1.0 if normalizer is None else float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))

    # Without the old wrapper itself, the new one holds its statistics.
    return unit(old or new) / unit(new if new is not None and new.norm_reward else None)
