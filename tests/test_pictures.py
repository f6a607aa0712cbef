import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import leo
from leo.envs import drawing
from leo.pictures.keyboard import Game

AGENT = Path(__file__).parent / "fixtures" / "agent-v1.safetensors"


@pytest.fixture
def run(tmp_path):
    """Three seeds. At step 10 × t, seed s reaches the goals a/x, a/y and b/z with 0.1 × (s + t) × (1, 2, 0)."""
    directory = tmp_path / "_costs $5 or $x^"
    directory.mkdir()
    (directory / "run.json").write_text(
        json.dumps(
            {
                "version": 1,
                "goals": ["a/x", "a/y", "b/z"],
                "recipe": "r",
                "settings": {"seed": 0, "teacher": {"gamma": 0.5}},
            }
        )
    )
    with (directory / "metrics.jsonl").open("w") as file:
        for time, seed in np.ndindex(3, 3):
            x = 0.1 * (seed + time)
            record = {"step": 10 * time, "seed": seed, "training_seconds": 2 * time, "eval_success": x}
            print(json.dumps(record | {"eval_success/leo": 1, "eval_per_goal": [x, 2 * x, 0]}), file=file)
        file.write('{"step": 30, "se')
    return directory


def test_curves_show_the_mean_and_an_interval(run):
    axes = leo.pictures.curves([run], x="time", policies=True).axes[0]
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[0, 0.1], [2, 0.2], [4, 0.3]])
    assert axes.collections[0].get_datalim(axes.transData).intervaly == pytest.approx([0, 0.4])
    assert [text.get_text() for text in axes.figure.legends[0].texts] == [run.name, f"{run.name}: leo"]
    np.testing.assert_allclose(leo.pictures.curves([run], goal="A/*").axes[0].lines[0].get_ydata(), [0.15, 0.3, 0.45])


def test_families_and_goals_show_the_last_record(run):
    assert [bar.get_width() for bar in leo.pictures.families([run]).axes[0].patches] == pytest.approx([0.45, 0])
    np.testing.assert_allclose(leo.pictures.per_goal([run]).axes[0].collections[0].get_offsets()[:, 0], [0.3, 0.6, 0])


@pytest.mark.parametrize("kind", ["curves", "Families", "goals", "timeline"])
def test_plot_command_writes_each_kind_for_any_run_name(kind, run, cli):
    assert cli("plot", run, "--kind", kind, "--out", run / "new" / "plot.PNG")[0] == 0
    assert np.asarray(Image.open(run / "new" / "plot.PNG")).std() > 5


@pytest.mark.parametrize(
    "flags, message",
    [("--kind graph --metric loss", "--metric has no effect"), ("--kind values", "needs a --goal")],
)
def test_plot_command_rejects_inconsistent_flags(flags, message, run, cli):
    code, _, error = cli("plot", run, "--out", run / "plot.png", *flags.split())
    assert code == 2 and message in error


def test_timeline_lists_achieved_goals_in_order_of_learning(run):
    axes = leo.pictures.timeline(run).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a/y", "a/x"]
    np.testing.assert_allclose(axes.collections[0].get_array(), [[0.2, 0.4, 0.6], [0.1, 0.2, 0.3]])


def test_results_of_a_sweep_have_metrics_and_settings(run):
    last = leo.results(run.parent).iloc[-1]
    assert (last["run"], last["seed"], last["step"], last["teacher.gamma"], last["recipe"]) == (
        str(run),
        2,
        20,
        0.5,
        "r",
    )
    assert last["eval_per_goal"] == {"a/x": 0.4, "a/y": 0.8, "b/z": 0}


def test_value_map_shows_learned_and_exact_values():
    agent = leo.load(AGENT)
    learned, exact = (
        axes.images[0].get_array() for axes in leo.pictures.value_map(agent, agent.task.goals.names[0]).axes[:2]
    )
    assert exact.max() == 1 and 0 < np.abs(learned - exact).max() < 0.1


def test_value_map_shows_the_values_of_the_requested_policy():
    agent = leo.load(AGENT)
    obs, goal, dual = agent.task.env.every_observation(), np.zeros(len(agent.task.goals), int), agent.agent
    for policy, q in {"leo": dual.teacher.network.for_goal, "uvfa": dual.student.network}.items():
        plotted = leo.pictures.value_map(agent, agent.task.goals.names[0], policy).axes[0].images[0].get_array()
        np.testing.assert_allclose(plotted.compressed(), q(obs, jnp.asarray(goal)).max(axis=1), rtol=1e-6)


def test_gif_needs_no_display_and_no_ffmpeg(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("DISPLAY", raising=False)
    agent = leo.load(AGENT)
    goals = agent.task.goals.names[0], agent.task.goals.names[-1]
    assert "reached 2 of 2" in cli("gif", AGENT, "--goal", *goals, "--out", tmp_path / "a.gif")[2]
    assert Image.open(tmp_path / "a.gif").n_frames == len(list(agent.pursue(*goals)))


def test_keyboard_control(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    import pygame

    task, games = leo.envs.make("gridworld", size=3, density=0), []
    presses = [pygame.K_LEFT, pygame.K_a, pygame.K_F1, pygame.K_UP, pygame.K_w, pygame.K_ESCAPE]
    monkeypatch.setattr(pygame.event, "wait", lambda _: pygame.event.Event(pygame.KEYDOWN, key=presses.pop(0)))
    monkeypatch.setattr(leo.pictures.keyboard, "Game", lambda *args: games.append(Game(*args)) or games[0])
    leo.pictures.play(task, "cell/0_0")
    assert (games[0].state.time, games[0].message) == (4, "Reached cell/0_0")
    assert games[0].render().getpixel((128, 128)) == drawing.AGENT
