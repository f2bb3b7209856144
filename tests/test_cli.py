"""Each command as a user runs it: in a process of its own, in a folder with the user's module."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import yaml

from sb3_cpo import CPO

ROOT = Path(__file__).parent.parent
ENVIRON = {
    **os.environ,
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this keeps Ray on the loopback interface.
}
COMMAND = [sys.executable, "-m", "sb3_cpo"]
BOILER = "--env Boiler-v0 --gym-packages cli_envs -params n_envs:2 n_steps:32"
RUN = "logs/cpo/Boiler-v0_1"


def run(folder, line, status=0):
    done = subprocess.run([*COMMAND, *line.split()], cwd=folder, env=ENVIRON, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has one run, in which an episode has 8 of heat and a crash."""
    folder = tmp_path_factory.mktemp("user")
    shutil.copy(ROOT / "tests/cli_envs.py", folder)
    limits = "--cost-limit heat=10 crash=0.5:probability"
    run(folder, f"train {BOILER} {limits} --env-kwargs heat:2 -n 128 --eval-freq 64 --seed 0")
    return folder


@pytest.mark.parametrize("command", ["", "train", "sweep"])
def test_help_loads_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", *COMMAND[1:], *command.split(), "--help"]
    done = subprocess.run(arguments, env=ENVIRON, capture_output=True, text=True, check=True)
    assert ("--cost-limit" if command else "export") in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "gymnasium" in imported
    assert not imported & {"torch", "rl_zoo3", "optuna", "ray", "mujoco", "matplotlib", "pandas"}


def test_train(folder):
    files = {str(path.relative_to(folder / RUN)) for path in (folder / RUN).rglob("*")}
    assert files >= {"Boiler-v0.zip", "best_model.zip", "evaluations.npz", "0.monitor.csv", "Boiler-v0/config.yml"}
    log = pd.read_csv(folder / RUN / "progress.csv")
    assert log["rollout/ep_cost_mean/heat"].dropna().tolist() == [8, 8]
    assert log["rollout/ep_cost_mean/crash"].dropna().tolist() == [1, 1]
    assert log["rollout/cost_limit/heat"].dropna().tolist() == [10, 10]


def test_eval_gates_on_the_limits(folder):
    report = json.loads(run(folder, f"eval {RUN} --json --episodes 8", status=1))
    assert (report["mean_costs"], report["feasible"], report["n_episodes"]) == ({"heat": 8, "crash": 1}, False, 8)
    assert abs(report["mean_reward"]) <= 4


def test_ctrl_c_leaves_a_model_that_continues(folder):
    """A terminal signals the whole process group, and so ends the environments' workers too."""
    line = f"train -i {RUN} -f stopped -n 100000000 --vec-env subproc --eval-freq -1 -params n_envs:1"
    log = folder / "stopped/cpo/Boiler-v0_1/progress.csv"
    options = {"cwd": folder, "env": ENVIRON, "stdout": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen([*COMMAND, *line.split()], **options) as process:
        while not (log.exists() and log.read_text().count("\n") > 2):
            assert process.poll() is None
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130
    stopped = CPO.load(log.with_name("Boiler-v0.zip"))
    assert stopped._n_updates >= 2 + 1

    run(folder, "train --algo cpo --env Boiler-v0 -i stopped/cpo/Boiler-v0_1/Boiler-v0.zip -f stopped -n 32")
    continued = CPO.load(folder / "stopped/cpo/Boiler-v0_2/Boiler-v0.zip")
    assert continued._n_updates == stopped._n_updates + 1
    assert continued.cost_limit == {"heat": 10, "crash": {"limit": 0.5, "kind": "probability", "default": None}}
    assert continued.total_costs["heat"] == 2 * 32


def test_enjoy(folder):
    output = run(folder, "enjoy --env Boiler-v0 --no-render -n 8")
    assert output.count("Episode heat: 8 (episode limit 10)") == output.count("Episode Reward") == 2
    assert "Mean crash: 1 (probability limit 0.5)" in output


def test_plot(folder):
    run(folder, f"plot {RUN} -o pictures/curves.png")
    picture = matplotlib.image.imread(folder / "pictures/curves.png")
    assert picture.shape[1] > 3 * picture.shape[0]  # The return and two costs, side by side
    assert picture.std() > 0


def test_tune(folder):
    limits = "--cost-limit heat=10 crash=inf"
    output = run(folder, f"tune {BOILER} {limits} -n 64 --n-trials 2 --eval-episodes 4 -f tuned --no-optim-plots")
    (path,) = (folder / "tuned/cpo").glob("best_*.yml")
    assert f"-conf {path.relative_to(folder)}" in output
    trials = pd.read_csv(next(path.parent.glob("report_*.csv")))
    best = yaml.safe_load(path.read_text())["Boiler-v0"]
    assert best["target_kl"] == pytest.approx(trials["params_target_kl"][trials["value"].idxmax()])
    assert (best["n_steps"], best["cost_limit"]["heat"]) == (32, 10)
    assert not list(path.parent.glob("Boiler-v0_*"))  # An empty run would pass for the latest.


def test_export(folder, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    run(folder, f"export {RUN} -o policy.onnx")
    obs = np.random.default_rng(0).uniform(0, 100, (5, 2)).astype(np.float32)
    action, std = onnxruntime.InferenceSession(folder / "policy.onnx").run(["action", "std"], {"obs": obs})
    model = CPO.load(folder / RUN / "Boiler-v0.zip")
    np.testing.assert_allclose(action, model.predict(obs, deterministic=True)[0], atol=1e-5)
    np.testing.assert_allclose(std, model.policy.log_std.exp().item(), rtol=1e-5)


SWEEP = f"sweep {BOILER} -n 64 --episodes 4 --cost-limit heat=3,crash=inf heat=5,crash=inf"


def check_sweep(folder, seeds):
    table = pd.read_csv(folder / "results.csv")
    expected = [[limit, seed, 4, limit > 4] for limit in (3, 5) for seed in seeds]
    assert table[["limit/heat", "seed", "mean_cost/heat", "feasible"]].values.tolist() == expected
    for path, seed in zip(table["run"], table["seed"], strict=True):
        assert CPO.load(folder / path / "Boiler-v0.zip").seed == seed
    assert matplotlib.image.imread(folder / "results.png").std() > 0


def test_sweep(folder):
    assert "0 of 2" in run(folder, f"{SWEEP} --seeds 0 1 --n-jobs 2 -f swept")
    check_sweep(folder / "swept", seeds=[0, 1])


# Even with usage statistics off, Ray's API server asks cloud providers' metadata addresses where it is. Tasks do not
# need that server.
RAY_HEAD = """
import sys, ray, ray._private.node

ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
context = ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=80 * 2**20)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


def test_sweep_on_ray(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RAY_HEAD], env=ENVIRON, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        run(folder, f"{SWEEP} --seeds 7 --ray-address {address} -f on_ray")
    check_sweep(folder / "on_ray", seeds=[7])
    assert "default_worker.py" in next((folder / "on_ray").rglob("command.txt")).read_text()


LAUNCH_SCRIPT = """
from rl_zoo3.train import train

import sb3_cpo

sb3_cpo.register_zoo()
train()
"""


def test_own_launch_script(tmp_path):
    flags = (
        "--algo cpo --env sb3_cpo/PointCircle-v0 -n 200 --eval-freq 200 --eval-episodes 1 -params n_envs:1 n_steps:200"
    )
    subprocess.run([sys.executable, "-c", LAUNCH_SCRIPT, *flags.split()], cwd=tmp_path, env=ENVIRON, check=True)
    folder = tmp_path / "logs/cpo/sb3_cpo-PointCircle-v0_1"
    assert np.load(folder / "evaluations.npz")["cost_limit"].tolist() == [10]
