"""The settings that every run has."""

import math
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from leo import envs
from leo.checks import UsageError
from leo.envs.env import CUSTOM
from leo.settings.options import INT32_LIMIT, Count, Fraction, Idle, Options, Section, Weight, Whole, one_of

# These change neither what is learned nor the records of metrics.jsonl, so a run may resume with other values.
RUNTIME_ONLY_FIELDS = {"out", "checkpoint_seconds", "shards", "distributed", "tensorboard", "wandb"}
GRIDWORLDS = ("gridworld", "gridworld-pixels")
_MAZE_ARGUMENTS = {
    "maze_size": "size",
    "maze_density": "density",
    "maze_seed": "layout_seed",
    "maze_steps": "episode_steps",
}
_MAX_SEEDS = 1024  # each seed has its own state in memory and its own agent file


class EnvironmentOptions(Options):
    """The task."""

    help_section = Section.ENVIRONMENT

    env: str = "gridworld"
    """gridworld, craftax-classic (each also with -pixels), craftax, random-maze, point-maze, long-maze, reacher,
    ant-maze, or your own as module:function."""
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of the environment's constructor or of your function."""
    goals: tuple[str, ...] = ()
    """Learn only the goals that match these names or patterns, such as 'inventory/*'."""
    task_reward: bool = False
    """Also learn the environment's own reward, as the auxiliary goal task_reward."""
    bound_binary_goals: Annotated[bool, Section.NETWORK] = True
    """Apply a sigmoid to the values of binary goals even if other goals have real rewards."""
    maze_size: Count = 16
    """Gridworld: number of cells on a side."""
    maze_density: Fraction = 0.3
    """Gridworld: probability that a cell is a wall."""
    maze_seed: Whole = 0
    """Gridworld: seed of the layout."""
    maze_steps: Count = 200
    """Gridworld: step limit of an episode."""

    @field_validator("env")
    @classmethod
    def _normalise_env(cls, name: str) -> str:
        return envs.resolve_env_name(name)

    @field_validator("env_args")
    @classmethod
    def _normalise_env_args(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: _normalise_env_argument(name, value) for name, value in arguments.items()}

    @field_validator("goals", mode="before")
    @classmethod
    def _allow_one_pattern(cls, goals: Any) -> Any:
        return (goals,) if isinstance(goals, str) else goals

    @property
    def env_options(self) -> dict[str, Any]:
        """The keyword arguments of `envs.make(self.env)`."""
        maze = {argument: getattr(self, name) for name, argument in _MAZE_ARGUMENTS.items()}
        return (maze if self.env in GRIDWORLDS else {}) | self.env_args

    def idle(self, task: envs.Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if task.goals.bounded:
            yield "bound_binary_goals", "no goal has real rewards"
        for name, argument in _MAZE_ARGUMENTS.items():
            if self.env not in GRIDWORLDS:
                yield name, f"it is a setting of gridworld, but the environment is {self.env}"
            elif argument in self.env_args:
                yield name, f"env_args sets {argument}"


class Settings(EnvironmentOptions):
    """The settings that every recipe has."""

    help_section = Section.RUN

    preset: str = "quick"
    """The source of the other defaults: quick (for minutes), long (for hours), large (for a GPU) or paper."""
    steps: Annotated[int, Field(ge=1)] = 1_000_000
    """Environment steps for each seed, rounded up to whole rollouts."""
    num_envs: Count = 64
    """Number of parallel environments."""
    rollout_length: Count = 16
    """Steps of each environment between updates."""
    seed: Whole = 0
    """The first seed."""
    seeds: Annotated[int, Field(ge=1, le=_MAX_SEEDS)] = 1
    """Number of independent seeds to train, counting up from the first."""
    out: Path | None = None
    """The run's directory. None is a directory under runs/ that is named after the settings."""
    init: Path | None = None
    """Initialise from the agent in this run or file, with its network settings. Goals are matched by name."""
    data: Path | None = None
    """Learn offline from this data set: a .npz file, a directory of .npy files, a recorded run, or Minari data."""
    record: bool = False
    """Write every transition to the run's directory, as a data set."""
    dtype: Annotated[str, one_of("dtype", "float32", "bfloat16")] = "float32"
    """dtype of matrix products in training: float32 or bfloat16. Sums, parameters and targets stay float32."""
    log_points: Count = 100
    """Maximum number of records in metrics.jsonl for each seed."""
    evals: Whole = 0
    """Number of evenly spaced records that include an evaluation of each policy. The last record always does."""
    eval_episodes: Whole = 4
    """Episodes for each goal in an evaluation. 0 disables evaluation."""
    eval_max_steps: Count | None = None
    """Step limit of an evaluation episode. None is 512, or the task's episode limit if that is longer."""
    checkpoint_seconds: Weight = 240.0
    """Interval between checkpoints."""
    shards: Count = 1
    """Number of devices over which each seed's environments and minibatches are sharded."""
    distributed: bool = False
    """Join a multi-host job through jax.distributed, and shard over all of its devices."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run's directory."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    rare_goals: Annotated[Weight, Section.EXPLORATION] = 0.0
    """Sample a discovered goal in proportion to (1 + recent episodes that achieved it) ** -rare_goals. 0 is uniform."""
    goal_timeout: Annotated[Whole, Section.EXPLORATION] = 0
    """Sample a new goal after this many steps without achieving the commanded one. 0 disables the timeout."""
    post_goal_random_steps: Annotated[Whole, Section.EXPLORATION] = 0
    """Number of random actions after achieving a goal, to explore beyond it."""
    loop_escape_steps: Annotated[Whole, Section.EXPLORATION] = 0
    """When an all-goals agent is stuck in a loop, it pursues another goal for this many steps. 0 disables that."""
    loop_escape_in_training: Annotated[bool, Section.EXPLORATION] = False
    """Also use loop escape in training rollouts. Otherwise it applies to evaluation only."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.seed + self.seeds > INT32_LIMIT:
            raise UsageError(f"Seeds must be below 2**31, but the last would be {self.seed + self.seeds - 1}.")
        if self.steps_per_update >= INT32_LIMIT:
            raise UsageError(f"num_envs * rollout_length must be below 2**31, but is {self.steps_per_update:,}.")
        if self.updates >= INT32_LIMIT:
            limit = (INT32_LIMIT - 1) * self.steps_per_update
            raise UsageError(f"steps must be at most {limit:,}, which is 2**31 - 1 updates, but is {self.steps:,}.")
        if self.record and (self.seeds > 1 or self.shards > 1 or self.distributed):
            raise UsageError("record takes one seed on one device.")
        if self.evals > self.log_points:
            raise UsageError(f"evals must be at most log_points, which is {self.log_points}, but is {self.evals}.")
        return self

    @property
    def steps_per_update(self) -> int:
        """The number of environment steps in one rollout."""
        return self.num_envs * self.rollout_length

    @property
    def updates(self) -> int:
        """The number of rollouts that the run collects and learns from."""
        return -(-self.steps // self.steps_per_update)

    def idle(self, task: envs.Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if self.env == CUSTOM:
            yield from ((f"env_args.{name}", "the task is passed as an object") for name in self.env_args)
        if self.distributed:
            yield "shards", "distributed shards over every device of the job"
        if self.evals > self.updates:
            yield "evals", f"the run has only {self.updates} updates to evaluate after"
        if not self.eval_episodes:
            yield from ((name, "eval_episodes is 0") for name in ("evals", "eval_max_steps"))
        if not self.loop_escape_steps:
            yield "loop_escape_in_training", "loop_escape_steps is 0"
        if self.data:
            exploration = {name for name in self.get_fields() if self.get_section(name) is Section.EXPLORATION}
            for name in ("record", *sorted(exploration - {"loop_escape_steps"})):  # loop escape applies to evaluation
                yield name, "the run learns from data"

    def identity(self) -> dict[str, Any]:
        """The settings that identify the run, as JSON values."""
        return self.model_dump(mode="json", exclude=RUNTIME_ONLY_FIELDS)


def _normalise_env_argument(name: str, value: Any) -> Any:
    """`value` as it is after a round trip through run.json, so that training and loading build the same task."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple):
        return tuple(_normalise_env_argument(name, item) for item in value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise UsageError(f"env_args.{name} must be a finite number, a string, a bool, None or a tuple, but is {value!r}.")
