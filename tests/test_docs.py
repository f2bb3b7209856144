"""The documented code and the demo run, on a budget of one update per call."""

import re
from pathlib import Path

import matplotlib
import pytest

from sb3_cpo import CPO

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs(page, monkeypatch, tmp_path, capsys):
    learn = CPO.learn
    monkeypatch.setattr(CPO, "learn", lambda model, total_timesteps=1, **options: learn(model, 1, **options))
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {})
    assert re.search("limit|cost", capsys.readouterr().out)


def test_demo(tmp_path, capsys):
    matplotlib.use("agg")
    from examples.demo import main

    main(tmp_path, steps=4096)
    assert "the episode limit of 10" in capsys.readouterr().out
    assert CPO.load(tmp_path / "cpo_point_circle").cost_limit == 10
    assert matplotlib.image.imread(tmp_path / "demo.png").std() > 0
