"""Saved models last, and nothing is lost to an interruption."""

import json

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_cpo import CPO, Constraint
from tests.data.saved_model import FOLDER, make_env, outputs
from tests.helpers import flat


@pytest.mark.parametrize("version", [0])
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
    for name, state in load_from_zip_file(path, load_data=False)[1].items():
        for key in state.keys() - {"param_groups"}:
            th.testing.assert_close(loaded[name][key], state[key], rtol=0, atol=0)

    before = flat(model.policy)
    model.learn(128, reset_num_timesteps=False)
    assert model.cost_tracker.count.tolist() == [9, 9]
    assert 0 < (flat(model.policy) - before).norm() < 0.2 * before.norm()
