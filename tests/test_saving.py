"""Saved models last, and nothing is lost to an interruption."""

import base64
import io
import json
import multiprocessing
import os
import pickletools
import signal
import stat
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from itertools import cycle, pairwise, product

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_zip_file

from examples.ppo_lagrangian import PPOLagrangian
from sb3_cpo import CPO, Constraint
from sb3_cpo.policies import MlpPolicy
from sb3_cpo.rollout.tracking import CostTracker
from sb3_cpo.zip_format import FORMAT_VERSION, HEADER
from tests.data.saved_model import FOLDER, make_env, outputs
from tests.helpers import Hooks, Scripted, flat

FIXTURE = FOLDER / f"format_{FORMAT_VERSION}.zip"


@pytest.mark.parametrize("version", range(FORMAT_VERSION + 1))
def test_a_model_in_every_format_opens_whole(version):
    path = FOLDER / f"format_{version}.zip"
    record = json.loads(path.with_suffix(".json").read_text())
    model = CPO.load(path, make_env())
    assert list(model.constraints.items()) == [("fast", Constraint(0.3, "probability")), ("effort", Constraint(6))]
    assert (model.target_kl, model.num_timesteps, model.total_costs) == (0.02, 1024, record["total_costs"])
    assert model.cost_tracker.level.tolist() == record["cost_levels"]
    th.testing.assert_close(outputs(model, record["observations"]), record["outputs"], rtol=1e-4, atol=1e-5)
    actions, _ = model.predict(np.float32(record["observations"]), deterministic=True)
    np.testing.assert_allclose(actions, record["outputs"]["mean"], atol=1e-5)
    loaded = model.get_parameters()
    saved = load_from_zip_file(path, load_data=False)[1]
    saved.pop("gradient_size", None)  # Only format 3 has it, and nothing reads it.
    for name, state in saved.items():
        for key in state.keys() - {"param_groups"}:
            th.testing.assert_close(loaded[name][key], state[key], rtol=0, atol=0)

    before = flat(model.policy)
    model.learn(128, reset_num_timesteps=False)
    assert model.cost_tracker.count.tolist() == [9, 9]
    assert 0 < (flat(model.policy) - before).norm() < 0.2 * before.norm()


@pytest.mark.parametrize("version", range(FORMAT_VERSION + 1))
def test_a_saved_critic_computes_the_same_however_it_is_opened(version, tmp_path):
    path = FOLDER / f"format_{version}.zip"
    record = json.loads(path.with_suffix(".json").read_text())
    loaded = CPO.load(path)
    filled = CPO("MlpPolicy", make_env(), loaded.cost_limit, policy_kwargs={"net_arch": [8]})
    filled.set_parameters(path)
    loaded.save(tmp_path / "again")
    loaded.policy.save(tmp_path / "policy")
    models = [filled, CPO.load(tmp_path / "again"), CPO.from_pretrained(path, make_env(), loaded.cost_limit)]
    for policy in [*(model.policy for model in models), type(loaded.policy).load(tmp_path / "policy")]:
        values = policy.predict_values(th.tensor(record["observations"])).tolist()
        th.testing.assert_close(values, record["outputs"]["values"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "actor", "critic"),
    [
        ({}, "Tanh", "ReLU"),
        ({"relu_critic": False}, "Tanh", "Tanh"),
        ({"activation_fn": th.nn.PReLU}, "PReLU", "PReLU"),
        ({"activation_fn": th.nn.ELU, "relu_critic": True}, "ELU", "ReLU"),
    ],
)
def test_the_critic_has_relu_units_unless_others_are_asked_for(options, actor, critic, tmp_path):
    model = small(policy_kwargs={"net_arch": [4, 4], **options}).learn(32)
    model.save(tmp_path / "model")
    loaded = CPO.load(tmp_path / "model")
    assert th.equal(flat(loaded.policy), flat(model.policy))
    for extractor in (model.policy.mlp_extractor, loaded.policy.mlp_extractor):
        assert [type(layer).__name__ for layer in extractor.policy_net[1::2]] == [actor] * 2
        assert [type(layer).__name__ for layer in extractor.value_net[1::2]] == [critic] * 2


class OwnCritic(MlpPolicy):
    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        self.mlp_extractor.value_net = th.nn.Sequential(th.nn.Linear(5, 4), th.nn.LayerNorm(4), th.nn.ELU())


def test_a_subclass_keeps_its_own_critic(tmp_path):
    model = CPO(OwnCritic, Scripted(), 99, n_steps=16, policy_kwargs={"net_arch": [4]}).learn(16)
    assert isinstance(model.policy.mlp_extractor.value_net[1], th.nn.LayerNorm)
    model.save(tmp_path / "model")
    observations = th.randn(3, 5)
    values = CPO.load(tmp_path / "model").policy.predict_values(observations)
    assert th.equal(values, model.policy.predict_values(observations))


def test_weights_from_ppo_bring_their_units_unless_only_the_actor_is_taken():
    source, model, observations = PPO("MlpPolicy", Scripted()).policy, CPO("MlpPolicy", Scripted()), th.randn(3, 5)
    actor = {key: value for key, value in source.state_dict().items() if "value_net" not in key}
    model.policy.load_state_dict(actor, strict=False)
    assert isinstance(model.policy.mlp_extractor.value_net[1], th.nn.ReLU)
    model.policy.load_state_dict(source.state_dict())
    assert th.equal(model.policy.predict_values(observations), source.predict_values(observations))


def small(cost_limit=3, env=None, algorithm=CPO, **options):
    options = {"n_steps": 16, "cg_max_steps": 2, "n_critic_updates": 1, "policy_kwargs": {"net_arch": [4]}, **options}
    return algorithm("MlpPolicy", env or Scripted(), cost_limit, **options)


def two_costs():
    return Scripted(lambda env, action: {"heat": action[0] ** 2, "wear": 100 * action[1] ** 2})


def state(model):
    """A copy of every tensor that the model saves."""
    return {
        name: {key: value for key, value in part.items() if key != "param_groups"}
        for name, part in deepcopy(model.get_parameters()).items()
    }


def assert_same(first, second):
    th.testing.assert_close(first, second, rtol=0, atol=0)


def pickled_text(path):
    """The strings in the zip's pickled attributes, which include every module and class that they name."""
    attributes = json.loads(zipfile.ZipFile(path).read("data")).values()
    pickles = [base64.b64decode(a[":serialized:"]) for a in attributes if isinstance(a, dict) and ":serialized:" in a]
    return [text for pickle in pickles for _, text, _ in pickletools.genops(pickle) if isinstance(text, str)]


def rewrite(path, target, **members):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, members.get(name) or old.read(name))
    return target


def test_a_migration_adds_nothing_of_cpo_to_another_algorithm(tmp_path):
    """Its zips in formats 2 and 3 differ only in the header."""
    model = PPOLagrangian("MlpPolicy", Scripted(), 1, n_steps=8, batch_size=8).learn(8)
    model.save(tmp_path / "new.zip")
    header = json.dumps({"format_version": 2, "algorithm": "CostOnPolicyAlgorithm"})
    loaded = PPOLagrangian.load(rewrite(tmp_path / "new.zip", tmp_path / "old.zip", **{HEADER: header}))
    assert th.equal(flat(loaded.cost_critic), flat(model.cost_critic))


def test_the_newest_fixture_has_what_a_model_saves_now(tmp_path):
    """If this fails, the format has changed: see ``sb3_cpo/zip_format.py``."""
    assert json.loads(zipfile.ZipFile(FIXTURE).read(HEADER)) == {"format_version": FORMAT_VERSION, "algorithm": "CPO"}
    CPO.load(FIXTURE).save(tmp_path / "now")
    then, now = (load_from_zip_file(zipped, load_data=False)[1] for zipped in (FIXTURE, tmp_path / "now"))
    assert {name: set(part) for name, part in now.items()} == {name: set(part) for name, part in then.items()}


def test_a_zip_names_only_public_classes_and_no_code(tmp_path):
    small({"cost": Constraint(0.5, "probability")}).learn(32).save(tmp_path / "model")
    CPO.load(tmp_path / "model", tensorboard_log=tmp_path).save(tmp_path / "with_path")
    for path in [*tmp_path.iterdir(), *FOLDER.glob("format_*.zip")]:
        text = pickled_text(path)
        ours = {pair for pair in pairwise(text) if pair[0].startswith("sb3_cpo")}
        assert ours == {("sb3_cpo.policies", "MlpPolicy"), ("sb3_cpo.buffers", "CostRolloutBuffer")}
        assert not [word for word in text if word.startswith(("cloudpickle", "pathlib")) or word.endswith(".py")]


def test_newer_damaged_and_foreign_files_are_named(tmp_path):
    whole, path = FIXTURE.read_bytes(), tmp_path / "other.zip"

    def refused(message):
        for read in (CPO.load, model.set_parameters):
            with pytest.raises(ValueError, match=f"other.zip {message}"):
                read(tmp_path / "other")

    model = small()
    rewrite(FIXTURE, path, **{HEADER: '{"format_version": 999}'})
    refused("has format version 999.*upgrade")
    rewrite(FIXTURE, path, **{HEADER: json.dumps({"format_version": FORMAT_VERSION, "algorithm": "Sibling"})})
    refused("was saved by Sibling, not by CPO")
    for size in [0, *range(40, len(whole), 997), len(whole) - 1]:
        path.write_bytes(whole[:size])
        refused("is truncated or damaged")
    path.write_bytes(whole[:1000] + b"\0" + whole[1001:])
    refused("is truncated or damaged")
    for algorithm in (PPO, TRPO):
        algorithm("MlpPolicy", Scripted()).save(path)
        refused(f"was saved by {algorithm.__name__}, not by CPO.*from_pretrained")
    model.policy.save(path)
    refused("is not a model.*data.pkl")
    path.write_text("version https://git-lfs.github.com/spec/v1")
    refused("is not a model.*not a readable zip")
    with pytest.raises(FileNotFoundError, match=r"missing\.zip"):
        CPO.load(tmp_path / "missing")


def test_a_subclass_shares_its_zips():
    class Mine(CPO):
        pass

    Mine.load(FIXTURE).save(file := io.BytesIO())
    assert_same(state(CPO.load(file)), state(CPO.load(FIXTURE)))


@pytest.mark.parametrize(
    "limits",
    [{"wear": 1, "heat": 1}, {"heat": 1}, {"heat": 1, "other": 1}, {"heat": 1, "wear": Constraint(1, "average")}],
)
def test_parameters_for_other_costs_are_refused(limits, tmp_path):
    source, model = small({"heat": 1, "wear": 1}, two_costs()).learn(16), small(limits, two_costs())
    source.save(tmp_path / "model")
    before = state(model)
    for given, exact_match in product([source.get_parameters(), tmp_path / "model"], [True, False]):
        with pytest.raises(ValueError, match=r"for the costs \['episode heat', 'episode wear'\], but this model has"):
            model.set_parameters(given, exact_match)
    assert_same(state(model), before)
    model.set_parameters({"policy": source.policy.state_dict()}, exact_match=False)
    assert th.equal(flat(model.policy), flat(source.policy))


def test_loading_with_the_costs_in_another_order_keeps_their_columns():
    model = CPO.load(FIXTURE, make_env(), cost_limit={"effort": 5, "fast": 0.2})
    assert list(model.constraints.items()) == [("fast", Constraint(0.2, "probability")), ("effort", Constraint(5))]
    assert model.learn(1).cost_tracker.count.tolist() == [9, 9]


def test_set_parameters_copies_and_is_undone_if_it_fails():
    source, model = small().learn(16), small()
    before, untrained = state(source), state(model)
    with pytest.raises(ValueError, match=r"CostTracker\.level has the shape \(1,\), but was given \(2,\)"):
        model.set_parameters({**source.get_parameters(), "cost_tracker": CostTracker(2).state_dict()})
    assert_same(state(model), untrained)
    model.set_parameters(source.get_parameters())
    model.learn(16)
    assert_same(state(source), before)


def test_array_state_skips_nothing():
    tracker = CostTracker(1)
    tracker.scalar = np.float64(2)
    assert tracker.state_dict()["scalar"] == 2
    for given, strict in [({"level": th.ones(1)}, True), ({"levl": th.ones(1)}, False)]:
        with pytest.raises(ValueError, match="CostTracker holds"):
            tracker.load_state_dict(given, strict)
    tracker.load_state_dict({"level": th.ones(1)}, strict=False)
    assert tracker.level == 1


@pytest.mark.filterwarnings("ignore:Path")
@pytest.mark.parametrize("name", ["model", "model.zip", "model.v1", "new/folders/model", "folder", "folder.d"])
def test_save_writes_the_file_that_sb3_writes(name, tmp_path):
    def files(model, root):
        for folder in ("folder", "folder.d"):
            (root / folder).mkdir(parents=True)
        model.save(str(root / name))
        return {path.relative_to(root): path.stat().st_mode for path in root.rglob("*")}

    assert files(small(), tmp_path / "ours") == files(PPO("MlpPolicy", Scripted()), tmp_path / "theirs")


def test_save_follows_links_keeps_the_mode_and_takes_open_files(tmp_path):
    model, target, link = CPO.load(FIXTURE), tmp_path / "target.zip", tmp_path / "link.zip"
    target.touch(mode=0o600)
    link.symlink_to(target)
    model.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    with (tmp_path / "opened").open("w+b") as file:
        model.save(file)
        assert_same(state(CPO.load(file)), state(CPO.load(target)))
        assert not file.closed


def test_a_failed_save_leaves_the_previous_file(tmp_path):
    resource = pytest.importorskip("resource")
    model, path = CPO.load(FIXTURE), tmp_path / "model.zip"
    path.write_bytes(b"previous")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # The disk is full after 1,000 bytes.
    try:
        with pytest.raises(OSError, match=r"model\.zip"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    model.unsavable = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        model.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"previous"]


def train_and_save_for_ever(path, has_saved):
    model = CPO.load(path, Scripted())
    model.ballast = "x" * 2_000_000  # Most of the time goes to saving.

    def save(callback):
        model.save(path)
        has_saved.set()

    with suppress(KeyboardInterrupt):
        model.learn(10**9, Hooks(save), reset_num_timesteps=False)


@pytest.mark.skipif(sys.platform != "linux", reason="Needs fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_killed_at_random_moments_leaves_a_checkpoint_that_continues(tmp_path):
    path, steps, context = tmp_path / "model.zip", 0, multiprocessing.get_context("fork")
    small(n_steps=4).save(path)
    for delay, number in zip(np.random.default_rng(0).uniform(0, 0.15, 20), cycle([signal.SIGKILL, signal.SIGINT])):
        process = context.Process(target=train_and_save_for_ever, args=(path, has_saved := context.Event()))
        process.start()
        try:
            assert has_saved.wait(60)
            time.sleep(delay)
            os.kill(process.pid, number)
            process.join(5)
        finally:
            process.kill()
            process.join()
        previous, steps = steps, CPO.load(path).num_timesteps
        assert steps > previous


class AtLine:
    """Call ``action`` at the given line, counted over all that run in this package and in its context managers."""

    def __init__(self, line=None, action=None):
        self.line, self.action, self.count = line, action, 0

    def trace(self, frame, event, arg):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and (not module.startswith(("sb3_cpo", "contextlib")) or self.is_guard(frame)):
            return None
        self.count += event == "line"
        if event == "line" and self.count == self.line:
            self.action()
        return self.trace

    def is_guard(self, frame):
        """While the guard is being set up or taken down, only a real signal can arrive, and it is made to wait."""
        return (
            self.action is interrupt and "interruptions" in frame.f_code.co_filename + frame.f_back.f_code.co_filename
        )

    def run(self, function):
        previous = sys.gettrace()
        sys.settrace(self.trace)
        try:
            function()
        finally:
            sys.settrace(previous)
        return self.count


def interrupt():
    raise KeyboardInterrupt


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def default_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("action", [interrupt, ctrl_c])
def test_an_interruption_at_any_line_leaves_the_model_before_or_after_the_update(action, default_ctrl_c):
    model = small(env=Scripted(observations=spaces.Box(100, 101, (5,))), seed=0).learn(16)
    start, before = deepcopy(model.get_parameters()), state(model)

    def one_update(tracer):
        model.set_parameters(start)
        model.set_random_seed(0)
        return tracer.run(lambda: model.learn(16))

    n_lines = one_update(AtLine(action=action))
    after, outcomes = state(model), set()
    for line in np.random.default_rng(0).integers(1, n_lines, 50):
        with pytest.raises(KeyboardInterrupt):
            one_update(AtLine(line, action))
        outcomes.add(is_after := model.cost_tracker.count.item() == 2)
        assert_same(state(model), after if is_after else before)
        assert th.is_grad_enabled()
    assert outcomes >= {False, action is ctrl_c}
    one_update(AtLine())
    assert_same(state(model), after)


def test_a_second_ctrl_c_does_not_wait_and_a_handler_that_saves_sees_a_whole_model(default_ctrl_c):
    model, seen = small().learn(16), []
    before = state(model)
    hook = model.policy.optimizer.register_step_post_hook(lambda *_: (ctrl_c(), ctrl_c(), seen.append("waited")))
    with pytest.raises(KeyboardInterrupt):
        model.learn(16)
    assert_same(state(model), before)

    hook.remove()
    model.policy.optimizer.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(state(model)))
    try:
        model.learn(16)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert_same(seen, [state(model)])


def test_training_in_another_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(small().learn, 16).result().cost_tracker.count == 1


@pytest.mark.parametrize("method", ["step", "reset"])
def test_after_an_error_in_the_environment_the_model_saves_and_learns_on(method, monkeypatch):
    env = make_vec_env(Scripted, 2, env_kwargs={"info": lambda env, action: {"cost": env.age}})
    model = small(env=env, n_steps=12).learn(1)
    before = state(model)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(env.envs[1].unwrapped, method, lambda *args, **kwargs: 1 / 0)
        model.learn(1, reset_num_timesteps=method == "reset")
    model.save(file := io.BytesIO())
    assert_same(state(CPO.load(file)), before)
    model.learn(1, reset_num_timesteps=False)
    # Each cost is the true age of its episode.
    np.testing.assert_array_equal(model.ledger.ages + 1, model.rollout_buffer.costs[..., 0])
