"""What each experiment of docs/results.md trains and draws."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from leo import pictures

Overrides = dict[str, Any]


@dataclass(frozen=True)
class Arm:
    """A recipe with settings. If it has `trials`, each is run on seed 0, and the arm takes the best one's settings.

    With `after`, it starts from that arm's agent.
    """

    recipe: str
    settings: Overrides = field(default_factory=dict)
    trials: tuple[Overrides, ...] = ()
    after: str | None = None


@dataclass(frozen=True)
class Experiment:
    """Arms by name, the settings that they share, and the plots by their files' suffixes."""

    shared: Overrides
    arms: dict[str, Arm]
    plots: Mapping[str, Callable[[list[Path]], Any]] = field(default_factory=dict)


def _tune_learning_rate(recipe: str, **settings: Any) -> Arm:
    rates = [{"learning_rate": rate} for rate in (1e-3, 3e-3, 1e-2)]
    return Arm(recipe, settings, tuple(rate | ({"teacher": rate} if "dual" in recipe else {}) for rate in rates))


def _plot_teacher_and_student(runs: list[Path]) -> Any:
    dual = [run for run in runs if run.name == "dual_leo_pqn"]
    return pictures.curves(dual, goal="inventory/coal_*", policies=True)


ONE_SEED, THREE_SEEDS = {"seed": 100}, {"seed": 100, "seeds": 3}
REPLAY = {"replay_sequences": 32, "rare_replay_sequences": 32}
CLASSIC = ONE_SEED | {"env": "craftax-classic", "evals": 4, "eval_episodes": 8}
MAZE = THREE_SEEDS | {"maze_size": 24, "maze_seed": 1, "steps": 5e5, "evals": 10, "eval_episodes": 2}
DISCRETE = ("leo_pqn", "dual_leo_pqn", "dual_leo_ppo", "ppo", "pqn", "pqn_her", "pqn_all_goals")
CONTINUOUS = {name: Arm(name) for name in ("leo_metric", "td3_her", "crl")}
CURVES = {"": pictures.curves}
BY_TIME = CURVES | {"-time": partial(pictures.curves, x="time")}

EXPERIMENTS = {
    "classic": Experiment(
        CLASSIC,
        {
            "leo_pqn": Arm("leo_pqn", {"evals": 8}),
            "dual_leo_pqn": Arm("dual_leo_pqn"),
            "pqn": Arm("pqn", REPLAY),
            "ppo": Arm("ppo"),
        },
        {"-timeline": lambda runs: pictures.timeline(runs[0])},
    ),
    "deep": Experiment(
        CLASSIC | {"steps": 1e7},
        {
            "leo_pqn": Arm("leo_pqn", {"seed": 102}),
            "dual_leo_pqn": Arm("dual_leo_pqn"),
            "dual_leo_ppo": Arm("dual_leo_ppo"),
            "pqn": Arm("pqn", {"seed": 102} | REPLAY),
            "ppo": Arm("ppo", {"seed": 102}),
            "long": Arm("leo_pqn", {"seed": 102, "preset": "long", "steps": 1.6e7, "eval_episodes": 4}),
        },
        {"-handover": _plot_teacher_and_student},
    ),
    "warm-start": Experiment(
        CLASSIC | {"steps": 3e5, "evals": 1, "loop_escape_steps": 0},
        {
            "early": Arm("leo_pqn", {"steps": 1e6, "goals": ("inventory/*", "block_map/*", "mob_map/*")}),
            "warm": Arm("leo_pqn", {"learning_rate": 2e-3}, after="early"),
            "scratch": Arm("leo_pqn"),
        },
    ),
    "pixels": Experiment(
        ONE_SEED | {"evals": 1},
        {
            "gridworld": Arm("leo_pqn", {"env": "gridworld-pixels", "steps": 2e5}),
            "classic": Arm("leo_pqn", {"env": "craftax-classic-pixels", "steps": 5e5}),
        },
    ),
    "craftax": Experiment(
        ONE_SEED | {"env": "craftax", "evals": 2, "eval_episodes": 2},
        {
            "quick": Arm("leo_pqn", {"dtype": "bfloat16"}),
            "long": Arm("leo_pqn", {"preset": "long", "seed": 101, "steps": 6e6}),
        },
    ),
    "maze": Experiment(
        MAZE,
        {name: _tune_learning_rate(name) for name in DISCRETE}
        | {"pqn_her": _tune_learning_rate("pqn_her", her_goals=2, her_per_trajectory=False)}
        | {"pqn_all_goals": _tune_learning_rate("pqn_all_goals", steps=5e4, evals=4)},
        CURVES,
    ),
    "q-map": Experiment(
        ONE_SEED | {"env": "random-maze"}, {"q_map": Arm("q_map"), "dense": Arm("leo_pqn", {"steps": 2e5})}
    ),
    "long-maze": Experiment(THREE_SEEDS | {"env": "long-maze", "evals": 8, "eval_episodes": 2}, CONTINUOUS, BY_TIME),
    "ant-maze": Experiment(ONE_SEED | {"env": "ant-maze", "evals": 4, "eval_episodes": 2}, CONTINUOUS, BY_TIME),
}
