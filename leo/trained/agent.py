"""A trained agent, and the ways to command and evaluate it."""

import functools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo.agents import Agent, LoopEscape, Policy
from leo.checks import UsageError, require_positive, resolve_name, typed
from leo.envs import TASK_REWARD, Task, single
from leo.envs.env import remove_weak_types
from leo.fields import describe_structure
from leo.nets import Memory
from leo.settings import Settings
from leo.trained.actor import Actor, get_all_goals_network
from leo.trained.commands import Command, resolve_command
from leo.trained.episode import Episode
from leo.trained.evaluation import EPISODES, Evaluation, Moment, RandomPolicy, evaluate, resolve_max_steps
from leo.trained.export import export_policy
from leo.trained.returns import RETURN_EPISODES, compute_returns


@dataclass(frozen=True, eq=False, repr=False)
class TrainedAgent:
    """The result of `leo.train` and `leo.load`.

    A command is one of:

    - a goal's name;
    - any of several goals: a pattern (`"tools/*"`), `"a|b"`, or a list of names;
    - a mapping from names or patterns to weights, for acting greedily on the weighted sum of Q-values;
    - a point, in a continuous goal space.

    A `policy` argument is a key of `policies`, or `"random"`. The default is the first key.

    Attributes:
        agent: The recipe's agent, without optimizer state.
        task: The environment and goals that it was trained on.
        recipe: The recipe's name.
        settings: The run's settings.
        seed: The seed that it was trained with.
        step: The number of environment steps that it was trained for.
    """

    agent: Agent
    task: Task
    recipe: str
    settings: Settings
    seed: int
    step: int

    @functools.cached_property
    def policies(self) -> dict[str, Policy]:
        """The agent's batched policies, by name."""
        return dict(self.agent.policies(jnp.asarray(min(self.step / self.settings.steps, 1.0))))

    @functools.cached_property
    def memory(self) -> Memory:
        """The agent's recurrent cells, for acting on batches."""
        return Memory(self.agent)

    @functools.cached_property
    def loop_escape(self) -> LoopEscape:
        """The loop escape that the setting `loop_escape_steps` defines."""
        return LoopEscape(self.agent, self.settings.loop_escape_steps)

    @functools.cached_property
    def observation_structure(self) -> dict[str, str]:
        """The type and shape of each field of an observation, by name."""
        return describe_structure(self.task.example_obs)

    def resolve_policy_name(self, name: str | None) -> str:
        """Return the canonical name for a `policy` argument."""
        return next(iter(self.policies)) if name is None else resolve_name("policy", name, [*self.policies, "random"])

    def resolve_max_steps(self, max_steps: int | None) -> int:
        """Return `max_steps`, or else the setting `eval_max_steps`, or else the default of `leo.evaluate`."""
        return resolve_max_steps(self.task, self.settings.eval_max_steps if max_steps is None else max_steps)

    @typed
    def policy(self, name: str | None = None) -> Policy:
        """Return a policy: a function from a batch of observations, goal indices and a key to actions."""
        return self.policies.get(self.resolve_policy_name(name), RandomPolicy(self.task))

    @typed
    def act(self, obs: PyTree, command: Command, key: PRNGKeyArray | None = None, policy: str | None = None) -> Array:
        """Return the action for one observation, without loop escape. Pass `key` to reproduce a stochastic policy."""
        if self.memory.cells:
            raise UsageError("This agent has a memory. Create episode = agent.episode(), and call episode.act.")
        return Episode(self, policy, loop_escape_steps=0).act(obs, command, key)

    @typed
    def episode(self, policy: str | None = None) -> Episode:
        """Return the agent at the start of an episode, for acting step by step with memory and loop escape."""
        return Episode(self, policy)

    @typed
    def compute_values(self, obs: PyTree) -> Float[np.ndarray, " goals"]:
        """Return every goal's value for one observation, in the order of `task.goals.names`.

        It needs an all-goals network. An agent with a memory treats `obs` as the first observation of an episode.
        """
        return Episode(self, None, loop_escape_steps=0).compute_values(obs)

    @typed
    def reachable(self, obs: PyTree, count: int = 10) -> dict[str, float]:
        """Return the `count` highest of `compute_values`, by goal name and in descending order."""
        return Episode(self, None, loop_escape_steps=0).reachable(obs, count)

    @typed
    def pursue(
        self,
        *commands: Command,
        max_steps: int | None = None,
        seed: int = 0,
        policy: str | None = None,
        start_state: Any = None,
    ) -> Generator[Moment]:
        """Yield the states of one episode, in which the agent completes `commands` in order.

        Args:
            commands: The episode stops when the last is completed. A weighted command is completed by any goal with
                a positive weight. An auxiliary goal with a real-valued reward is never completed.
            max_steps: The step limit, with the default of `evaluate`.
            seed: The random seed of the environment and the policy.
            policy: The policy's name.
            start_state: The environment state to start from, such as a `Moment.state` or a state of
                `task.env.unwrapped`. By default, a new reset.
        """
        task, max_steps = self.task, self.resolve_max_steps(max_steps)
        require_positive(commands=len(commands), max_steps=max_steps)
        resolved, episode = [resolve_command(task.goals, command) for command in commands], self.episode(policy)
        reset_key, key = jax.random.split(jax.random.key(seed))
        state, obs = single.reset(task, reset_key)[:2] if start_state is None else _observe_start(task, start_state)
        command_index = 0
        try:
            for step, (action_key, step_key) in enumerate(jax.random.split(key, (max_steps, 2))):
                action, goal = episode.step(obs, resolved[command_index], action_key)
                if step == 0:
                    yield Moment(state, 0, goal, False)
                state, obs, achieved, done = single.step(task, state, action, step_key)
                reached = resolved[command_index].is_achieved(task.goals, state, achieved)
                yield Moment(state, command_index, goal, reached)
                command_index += reached
                if done or command_index == len(commands):
                    break
        finally:
            task.vector_env.close(state)

    @typed
    def evaluate(
        self,
        episodes: int = EPISODES,
        max_steps: int | None = None,
        seed: int = 0,
        policy: str | None = None,
        loop_escape_steps: int | None = None,
        *,
        goals: str | Sequence[str] = "*",
        record_actions: bool = False,
    ) -> Evaluation:
        """Measure success rates with `leo.evaluate`.

        `max_steps` and `loop_escape_steps` override the run's settings `eval_max_steps` and `loop_escape_steps`.
        """
        return evaluate(
            self.task,
            self.policy(policy),
            episodes,
            self.resolve_max_steps(max_steps),
            seed,
            goals=goals,
            record_actions=record_actions,
            memory=self.memory,
            loop_escape=self._make_loop_escape(policy, loop_escape_steps),
        )

    @typed
    def evaluate_return(
        self,
        episodes: int = RETURN_EPISODES,
        command: Command | None = None,
        *,
        reward_goal: str | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        policy: str | None = None,
        loop_escape_steps: int | None = None,
    ) -> Float[np.ndarray, " episodes"]:
        """Return each episode's undiscounted sum of the environment's reward.

        Args:
            episodes: The number of episodes. Each runs until the environment terminates or truncates it.
            command: What the agent pursues throughout. By default `reward_goal`, or else the goal `task_reward`.
            reward_goal: Sum the reward of this goal, until it terminates, instead of the environment's reward.
            max_steps: Truncate episodes after this many steps.
            seed: The random seed.
            policy: The policy's name.
            loop_escape_steps: Overrides the run's setting; 0 disables loop escape.
        """
        goals, is_random = self.task.goals, isinstance(self.policy(policy), RandomPolicy)
        if command is None:
            command = reward_goal or (goals.names[0] if is_random else TASK_REWARD)
            if command == TASK_REWARD and command not in goals.names:
                raise UsageError(
                    "This agent has no task_reward goal. Train with task_reward=True, or pass the command to pursue."
                )
        resolved = resolve_command(goals, command)
        actor = self.make_actor(policy, loop_escape_steps, weighted=resolved.weights is not None)
        reward_index = None if reward_goal is None else goals.index(reward_goal)
        return compute_returns(self.task, actor, resolved, episodes, max_steps, seed, reward_index)

    @typed
    def export(self, path: str | Path, policy: str | None = None) -> None:
        """Write `policy` to `path` with `jax.export`, and its goal names and input shapes to `path` + `.json`."""
        export_policy(self.task, self.policy(policy), self.memory, Path(path).expanduser())

    def make_actor(self, policy: str | None, loop_escape_steps: int | None = None, weighted: bool = False) -> Actor:
        """Return the actor of `policy`. For `weighted` commands, the default is the all-goals network's policy."""
        if weighted and policy is None:
            policy = next((name for name, x in self.policies.items() if get_all_goals_network(x) is not None), None)
        loop_escape = self._make_loop_escape(policy, loop_escape_steps)
        return Actor(self.policy(policy), self.memory, loop_escape, self.agent.values)

    def _make_loop_escape(self, policy: str | None, steps: int | None) -> LoopEscape:
        if not isinstance(self.policy(policy), RandomPolicy):
            return self.loop_escape if steps is None else LoopEscape(self.agent, steps)
        if steps:
            raise UsageError(f"loop_escape_steps={steps} has no effect on the random policy, which ignores its goal.")
        return LoopEscape()

    def __repr__(self) -> str:
        return f"TrainedAgent({self.recipe} on {self.settings.env}, seed {self.seed}, step {self.step:,})"


def _observe_start(task: Task, start_state: Any) -> tuple[Any, PyTree]:
    """Validate `start_state`, and return it in the environment's dtypes, with its observation."""
    if not task.vector_env.can_shard:
        raise UsageError("start_state needs a JAX environment. The state of a Gymnasium environment cannot be set.")
    if jax.tree.structure(start_state) != jax.tree.structure(task.example_state):
        start_state = task.env.wrap_state(start_state)
    expected, actual = (jax.tree.map(np.shape, state) for state in (task.example_state, start_state))
    if jax.tree.flatten(expected) != jax.tree.flatten(actual):
        raise UsageError(f"start_state must be one state, as from task.env.reset: shapes {expected}, but got {actual}.")
    state = jax.tree.map(lambda x, shape: jnp.asarray(x, shape.dtype), start_state, task.example_state)
    return state, remove_weak_types(task.env.observe(state))
