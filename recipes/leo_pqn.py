"""LEO: one network gives Q-values for every goal and action, so each transition updates every goal."""

from dataclasses import replace
from typing import Self

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

import leo
from leo import agents, nets, run
from leo.agents import Goals, Metrics, Policy, Progress, Stream


class Leo(agents.Agent):
    """Acts ε-greedily on the commanded goal's Q-values, and learns the Q-values of all goals."""

    learner: agents.Learner[nets.AllGoalsNetwork]
    objective: agents.AllGoalsTD
    explore: agents.EpsilonGreedy

    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, Array]:
        # The forward pass that selects the action also gives every goal's value, which the targets bootstrap from.
        q, values = self.learner.network.for_goal_and_values(obs, goal)
        return self.explore(q, progress, key), values

    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        rows = self.objective.rows(self.learner.network, stream, values=stream.notes)
        learner, metrics = self.learner.fit(self.objective.loss, stream, rows, progress, key)
        return replace(self, learner=learner), metrics

    def policies(self, progress: Progress) -> dict[str, Policy]:
        return {"leo": agents.Greedy(self.learner.network.for_goal)}

    def values(self, obs: PyTree) -> Array:
        return self.learner.network.values(obs)


class Settings(run.ReplayOptions, run.MemoryOptions, run.EpsilonOptions, run.LeoOptions, leo.Settings):
    """LEO: Q-learning for all goals at once."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> Leo:
    trunk_key, head_key = jax.random.split(key)
    trunk = config.make_trunk(task.example_obs, trunk_key, memory=config.memory)
    network = nets.AllGoalsQ(trunk, *task.sizes, bounded=task.goals.bounded_mask, **config.head_options, key=head_key)
    return Leo(
        learner=config.make_learner(network, config.updates),
        objective=agents.AllGoalsTD(config.gamma, **config.td_options),
        explore=agents.EpsilonGreedy(config.epsilon),
    )


PRESETS = leo.load_presets("leo_pqn")
recipe = leo.Recipe("leo_pqn", Settings, build, PRESETS, source=run.replayed)

if __name__ == "__main__":
    leo.main(recipe)
