"""The documented code and the demo run, on a budget of one update per call."""

import inspect
import re
from pathlib import Path

import matplotlib
import pytest

import sb3_cpo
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


def test_the_reference_has_every_public_name_with_its_parameters():
    listed = dict(re.findall(r"^\| `(\w+)\((.*?)\)` \| .* \| .* \|$", (ROOT / "docs/api.md").read_text("utf-8"), re.M))
    assert listed.keys() == set(sb3_cpo.__all__)
    for name, text in listed.items():
        parameters = inspect.signature(getattr(sb3_cpo, name)).parameters.values()
        written = ", ".join(p.name + ("" if p.default is p.empty else f"={p.default!r}") for p in parameters)
        assert written.startswith(text[:-3]) if text.endswith("...") else written == text


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
