"""Runs the `python` and `bash` blocks of each page of the manual, in order, in an empty directory.

A block with a title is written to that file. Training is shortened, except in Python blocks that have an assertion.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import leo

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r'^```(python|bash|toml)(?: title="(.*?)")?\n(.*?)^```', re.M | re.S)
MARKS = dict.fromkeys(["README", "environments", "goals", "loss", "settings"], ())
LONG_PAGES = ["adapters", "agent", "comparing", "continuous", "environment", "memory", "network", "q-map"]
MARKS |= dict.fromkeys(LONG_PAGES, pytest.mark.long)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", [pytest.param(p, id=p.stem, marks=MARKS.get(p.stem, pytest.mark.slow)) for p in PAGES])
def test_the_code_runs(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    configure, names = leo.Recipe.configure, {}
    for language, title, code in BLOCK.findall(page.read_text()):
        limit = {} if "assert" in code else {"steps": 4096}
        monkeypatch.setattr(
            leo.Recipe, "configure", lambda *args, limit=limit, **overrides: configure(*args, **overrides | limit)
        )
        if title:
            Path(title).write_text(code)
            sys.path_importer_cache.clear()
        elif language == "python":
            exec(code, names)
        elif language == "bash":
            for program, *args in map(shlex.split, code.splitlines()):
                status, _, error = cli(*args)
                assert (program, status) == ("leo-rl", 0), error


def test_the_generated_tables_of_settings_are_current():
    script = runpy.run_path(str(ROOT / "scripts/update_settings_docs.py"))
    assert script["PAGE"].read_text() == script["format_page"](), "Run python scripts/update_settings_docs.py"


def test_the_goals_added_to_craftax_are_achieved_in_the_right_states():
    import jax

    names = {}
    exec(BLOCK.search((ROOT / "docs/guides/goals.md").read_text())[3], names)
    task = names["make_task"]()
    state, added = leo.envs.env.zeros(task.example_state), jax.jit(task.goals.select("mine/*").achieved)
    state = state.replace(map=state.map + 3, light_map=state.light_map + 1)  # water everywhere
    armed = state.replace(inventory=state.inventory.replace(pickaxe=state.inventory.pickaxe + 2))
    fed = state.replace(achievements=state.achievements.at[names["Achievement"].EAT_COW.value].set(True))
    assert [added(x).tolist() for x in (state, armed, fed)] == [[False, False], [True, False], [False, True]]


@pytest.mark.long
def test_the_tour_runs_and_its_notebook_is_built_from_it(tmp_path, monkeypatch, optimised):
    import jupytext

    monkeypatch.chdir(tmp_path)
    script, notebook = (jupytext.read(ROOT / f"examples/tour.{kind}").cells for kind in ("py", "ipynb"))
    assert [cell.source for cell in script] == [cell.source for cell in notebook], (
        "jupytext --to ipynb examples/tour.py"
    )
    names = runpy.run_path(str(ROOT / "examples/tour.py"))
    assert names["success"] > 0.95 and names["edge_success"] > 0.9
