"""Controls an environment with the keyboard, through pygame-ce."""

import functools
import os
import sys
from typing import Any

import jax
import numpy as np

from leo.checks import UsageError, import_extra, typed
from leo.envs import Task, single
from leo.pictures.caption import GREEN, GREY, WHITE, add_caption

_WINDOW_PIXELS = 700


class Game:
    """The episode under the user's control. Without a fixed `goal`, a new one is sampled after each success."""

    def __init__(self, task: Task, goal: str | None, seed: int) -> None:
        self.task, self.fixed_goal = task, None if goal is None else task.goals.index(goal)
        self.rng, self.get_renderer = np.random.default_rng(seed), functools.cache(task.env.painter)
        self.state: Any = None
        self.reset("")

    def reset(self, message: str) -> None:
        """Start a new episode, and display `message`."""
        if self.state is not None:
            self.task.vector_env.close(self.state)
        self.state, _, achieved = single.reset(self.task, self._make_key())
        self.achieved, self.message, self.latest_goal = np.array(achieved), message, "none"
        self.sample_goal()

    def sample_goal(self) -> None:
        """Command the fixed goal, or a possible one that has not been achieved in this episode."""
        goals = self.task.goals
        excluded = goals.impossible | goals.auxiliary
        remaining = [i for i, name in enumerate(goals.names) if not self.achieved[i] and name not in excluded]
        self.goal = int(self.rng.choice(remaining or len(goals))) if self.fixed_goal is None else self.fixed_goal

    def step(self, action: Any) -> None:
        """Take `action`, and start a new episode if this one ends."""
        self.state, _, achieved, done = single.step(self.task, self.state, np.asarray(action), self._make_key())
        achieved, names = np.asarray(achieved), self.task.goals.names
        if (newly_achieved := np.flatnonzero(achieved & ~self.achieved)).size:
            self.latest_goal = names[newly_achieved[-1]]
        self.achieved |= achieved
        if achieved[self.goal]:
            self.message = f"Reached {names[self.goal]}"
            self.sample_goal()
        if done:
            self.reset("The episode ended")

    def render(self) -> Any:
        """Return a Pillow image of the state, the commanded goal and the number of achieved goals."""
        name = self.task.goals.names[self.goal]
        frame = self.get_renderer(name)(self.state)
        scale = max(1, round(_WINDOW_PIXELS / len(frame)))
        progress = f"Achieved {self.achieved.sum()} of {len(self.achieved)}. Latest: {self.latest_goal}"
        lines = [(f"Goal: {name}", WHITE), (progress, GREY), (self.message, GREEN)]
        return add_caption(frame.repeat(scale, axis=0).repeat(scale, axis=1), lines)

    def _make_key(self) -> jax.Array:
        return jax.random.key(int(self.rng.integers(2**31)))


@typed
def play(task: Task, goal: str | None = None, seed: int = 0) -> None:
    """Open a window, and control `task` with the keyboard until Escape.

    Return commands another goal, and Backspace starts a new episode.

    Args:
        task: Its environment must define `painter`.
        goal: The goal to display. By default a random one, which is replaced when it is achieved.
        seed: The random seed of the episodes and goals.
    """
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    pygame = import_extra("pygame", "play")
    game = Game(task, goal, seed)
    pygame.init()
    try:
        if not pygame.display.get_init() or pygame.display.get_driver() == "offscreen":
            raise UsageError("play needs a display, but none is available.")
        keys = task.env.keys()
        listing = ", ".join(f"{key}: {name}" for key, (_, name) in keys.items())
        print(f"{listing}\nreturn: another goal, backspace: another episode, escape: quit", file=sys.stderr)
        if task.vector_env.can_shard:  # compile the step now, or the first key press would repeat during compilation
            single.step(task, game.state, np.asarray(next(iter(keys.values()))[0]), jax.random.key(0))
        window = pygame.display.set_mode(game.render().size)
        pygame.display.set_caption("leo-rl")
        pygame.key.set_repeat(250, 80)
        key = ""
        while key != "escape":
            if key in keys:
                game.step(keys[key][0])
            elif key == "return":
                game.sample_goal()
            elif key == "backspace":
                game.reset("")
            image = game.render()
            window.blit(pygame.image.frombytes(image.tobytes(), image.size, "RGB"), (0, 0))
            pygame.display.flip()
            while (event := pygame.event.wait(200)).type not in (pygame.KEYDOWN, pygame.QUIT, pygame.WINDOWEXPOSED):
                pass  # the timeout lets Python handle Ctrl-C
            key = "escape" if event.type == pygame.QUIT else pygame.key.name(getattr(event, "key", 0))
    finally:
        task.vector_env.close(game.state)
        pygame.quit()
