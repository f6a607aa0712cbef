"""PQN: Q-learning for the commanded goal, with no target network. The goal is an input (a UVFA)."""

from dataclasses import replace
from typing import Self

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

import leo
from leo import agents, nets, run
from leo.agents import Goals, Metrics, Policy, Progress, Stream


class PQN(agents.Agent):
    """Learns each transition for the goals that its objective's relabeller chooses."""

    learner: agents.Learner[nets.GoalQ]
    objective: agents.GoalTD
    explore: agents.EpsilonGreedy

    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, None]:
        return self.explore(self.learner.network(obs, goal), progress, key), None

    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        label_key, fit_key = jax.random.split(key)
        rows = self.objective.rows(self.learner.network, stream, label_key)
        learner, metrics = self.learner.fit(self.objective.loss, stream, rows, progress, fit_key)
        return replace(self, learner=learner), metrics

    def policies(self, progress: Progress) -> dict[str, Policy]:
        return {"uvfa": agents.Greedy(self.learner.network)}


class Settings(run.ReplayOptions, run.MemoryOptions, run.EpsilonOptions, run.QOptions, leo.Settings):
    """PQN: Q-learning for the commanded goal."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray, relabeller: agents.Relabeller | None = None) -> PQN:
    (trunk_key, head_key), goals = jax.random.split(key), nets.GoalFeatures(len(task.goals), task.goals.features)
    inputs = goals.join(task.example_obs)
    trunk = config.make_trunk(inputs, trunk_key, memory=config.memory)
    network = nets.GoalQ(
        trunk, goals, task.env.num_actions, bounded=task.goals.bounded_mask, **config.head_options, key=head_key
    )
    return PQN(
        learner=config.make_learner(network, config.updates),
        objective=agents.GoalTD(config.gamma, relabeller=relabeller or agents.Commanded(), **config.td_options),
        explore=agents.EpsilonGreedy(config.epsilon),
    )


PRESETS = leo.load_presets("pqn")
recipe = leo.Recipe("pqn", Settings, build, PRESETS, source=run.replayed)

if __name__ == "__main__":
    leo.main(recipe)
