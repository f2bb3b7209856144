#!/usr/bin/env bash
# Install the last commit in a new environment outside the checkout, and use it there.
#
#   scripts/check_install.sh wheel|git|lowest [PYTHON]
#
# wheel:  from a wheel built here, with the newest dependencies
# git:    from this repository's git URL
# lowest: from the wheel, with the oldest dependencies that are allowed; use the oldest Python
#
# TESTS replaces pytest's arguments. The environment sees PYTHON's own packages if REUSE=1,
# which saves downloading torch again.
set -euo pipefail

mode=${1:?Usage: $0 wheel|git|lowest [PYTHON]}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${2:-python3}" -m venv ${REUSE:+--system-site-packages} "$work/venv"
cd "$work"
unset PYTHONPATH
export PATH="$work/venv/bin:$PATH" OMP_NUM_THREADS=1
git clone -q "$root" source

case $mode in
  git) packages=("git+file://$root@$(git -C source rev-parse HEAD)") ;;
  wheel | lowest) pip wheel -q --no-deps -w dist ./source && packages=(dist/*.whl) ;;
  *) echo "The mode must be wheel, git or lowest, not '$mode'." >&2 && exit 2 ;;
esac
if [ "$mode" = lowest ]; then
  # The floors in pyproject.toml, then those that Stable-Baselines3 sets in turn.
  packages+=($(sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([0-9.]*\).*/\1==\2/p' source/pyproject.toml))
  packages+=(gymnasium==0.29.1 'torch==2.8.*')
fi
pip install -q --no-compile "${packages[@]}"

# The base install alone does the main job.
python - <<'END'
from pathlib import Path

from stable_baselines3.common.utils import get_system_info

import sb3_cpo

get_system_info()
source, installed = Path("source/sb3_cpo"), Path(sb3_cpo.__file__).parent
assert "site-packages" in installed.parts, installed
missing = [file for file in source.rglob("*") if not (installed / file.relative_to(source)).exists()]
assert not missing, f"Not installed: {missing}"

task = "sb3_cpo/PointCircle-v0"
sb3_cpo.CPO("MlpPolicy", task, n_steps=512).learn(2048).save("model")
print(sb3_cpo.evaluate_constraints(sb3_cpo.CPO.load("model"), task, n_eval_episodes=5))
END

pip install -q --no-compile pytest rich tensorboard tqdm
mv source/tests source/examples .
python -m pytest -q ${TESTS:-tests/test_pretrained.py tests/test_saving.py tests/test_sb3.py tests/test_settings.py}
