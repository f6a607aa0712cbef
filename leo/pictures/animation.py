"""Writes episodes as captioned GIFs."""

import contextlib
import functools
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from leo.checks import UsageError, require_positive, resolve_name, typed
from leo.envs import Task
from leo.pictures.caption import GREEN, GREY, WHITE, add_caption
from leo.trained import Command, Evaluation, Moment, TrainedAgent

_PAUSE_MS = 1000  # the duration of a frame that completes a command, and of the last frame


@typed
def gif(
    agent: TrainedAgent,
    path: str | Path,
    *commands: Command,
    max_steps: int = 200,
    seed: int = 0,
    fps: float = 8,
    policy: str | None = None,
    start_state: Any = None,
) -> int:
    """Write the episode of `agent.pursue(*commands, ...)` to `path`. Return the number of completed commands."""
    episode = agent.pursue(*commands, max_steps=max_steps, seed=seed, policy=policy, start_state=start_state)
    titles = [
        f"Goal {i} of {len(commands)}: {x}" if len(commands) > 1 else f"Goal: {x}" for i, x in enumerate(commands, 1)
    ]
    return _write_gif(agent.task, episode, titles, "not reached", path, fps)


@typed
def write_episode_gif(
    evaluation: Evaluation, path: str | Path, goal: str, episode: int | np.integer, *, fps: float = 8
) -> None:
    """Write the episode of `evaluation.replay(goal, episode)` to `path`, such as that of `find_failure`."""
    goal = resolve_name("goal", goal, evaluation.goals)
    ending = f"not reached ({evaluation.get_end_reason(goal, episode)})"
    _write_gif(evaluation.task, evaluation.replay(goal, episode), [f"Goal: {goal}"], ending, path, fps)


def validate_gif_path(path: str | Path) -> Path:
    """Return `path`, expanded, if its suffix is `.gif`."""
    path = Path(path).expanduser()
    if path.suffix.lower() != ".gif":
        raise UsageError(f"A GIF's file name must end in .gif, but is {path}.")
    return path


def _write_gif(
    task: Task, episode: Generator[Moment], titles: Sequence[str], failure_text: str, path: str | Path, fps: float
) -> int:
    from PIL import Image

    require_positive(fps=fps)
    path, frames, moments = validate_gif_path(path), [], _render_episode(task, episode)
    for step, (moment, image) in enumerate(moments):
        outcome = ": reached" if moment.reached else f": {failure_text}" if step == len(moments) - 1 else ""
        lines = [(titles[moment.command], WHITE), (f"Step {step}{outcome}", GREEN if moment.reached else GREY)]
        frames.append(add_caption(image, lines).quantize(method=Image.Quantize.FASTOCTREE))  # 4× the default's speed
    durations = [_PAUSE_MS if moment.reached else 1000 / fps for moment, _ in moments[:-1]] + [_PAUSE_MS]
    path.parent.mkdir(parents=True, exist_ok=True)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return sum(moment.reached for moment, _ in moments)


def _render_episode(task: Task, episode: Generator[Moment]) -> list[tuple[Moment, np.ndarray]]:
    get_renderer = functools.cache(task.env.painter)

    def render(moment: Moment) -> tuple[Moment, np.ndarray]:
        return moment, np.array(get_renderer(moment.goal)(moment.state))

    with contextlib.closing(episode):
        if not task.vector_env.can_shard:  # a Gymnasium environment renders its current state, so it must not run ahead
            return [render(moment) for moment in episode]
        with ThreadPoolExecutor(1) as executor:  # the renderer compiles while the step does
            return list(executor.map(render, episode))
