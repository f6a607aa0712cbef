"""Goal-conditioned PPO: an actor and a critic that take the commanded goal as an input."""

from dataclasses import replace
from typing import Self

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

import leo
from leo import agents, nets, run
from leo.agents import Goals, Metrics, Policy, PolicyNotes, Progress, Stream


class GoalPPO(agents.Agent):
    """Learns from the commanded goal's rewards alone."""

    learner: agents.Learner[nets.ActorCritic]
    objective: agents.PPO

    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, PolicyNotes]:
        return self.objective.act(self.learner.network, obs, goal, key)

    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        rows = self.objective.rows(self.learner.network, stream, stream.notes)
        learner, metrics = self.learner.fit(self.objective.loss, stream, rows, progress, key)
        return replace(self, learner=learner), metrics

    def policies(self, progress: Progress) -> dict[str, Policy]:
        return {"uvfa": agents.Sampled(self.learner.network.logits)}


class Settings(run.MemoryOptions, run.PPOOptions, leo.Settings):
    """Goal-conditioned PPO."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> GoalPPO:
    (trunk_key, key), goals = jax.random.split(key), nets.GoalFeatures(len(task.goals), task.goals.features)
    inputs = goals.join(task.example_obs)
    trunk = config.make_trunk(inputs, trunk_key, memory=config.memory)
    network = nets.ActorCritic(
        trunk, goals, task.env.num_actions, bounded=task.goals.bounded_mask, **config.head_options, key=key
    )
    return GoalPPO(
        learner=config.make_learner(network, config.updates),
        objective=agents.PPO(config.gamma, config.gae_lambda, config.clip, config.entropy_weight, config.value_weight),
    )


PRESETS = leo.load_presets("ppo")
recipe = leo.Recipe("ppo", Settings, build, PRESETS)

if __name__ == "__main__":
    leo.main(recipe)
