"""Contrastive RL: a critic learns which goals follow a state and action, and an actor maximises that critic."""

from dataclasses import replace
from functools import partial
from typing import Self

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

import leo
from leo import agents, nets, run
from leo.agents import Goals, Metrics, Policy, Progress, Stream


class CRL(agents.Agent):
    """Explores by sampling from its stochastic actor, and learns from replay without any reward."""

    learner: agents.Learner[nets.ContrastiveControl]
    objective: agents.Contrastive

    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, None]:
        noise = jax.random.normal(key, (len(goal), self.learner.network.actor.width // 2))
        return self.learner.network.sample(obs, goal, noise)[0], None

    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        label_key, fit_key = jax.random.split(key)
        rows = self.objective.rows(stream, label_key)
        learner, metrics = self.learner.fit(self.objective.loss, stream, rows, progress, fit_key)
        return replace(self, learner=learner), metrics

    def policies(self, progress: Progress) -> dict[str, Policy]:
        return {"actor": agents.Deterministic(self.learner.network.act)}


class Settings(run.ReplayOptions, run.FactoredOptions, leo.Settings):
    """Contrastive RL."""

    help_section = leo.settings.Section.OBJECTIVE

    logsumexp_penalty: run.Weight = 0.1
    """Weight of the penalty on the squared logsumexp of the critic's logits."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> CRL:
    goals = nets.GoalFeatures(len(task.goals), task.goals.features)
    network = nets.ContrastiveControl(
        config.make_trunk, task.example_obs, goals, task.env.num_actions, config.rank, key=key
    )
    return CRL(
        learner=config.make_learner(network, config.updates),
        objective=agents.Contrastive(config.gamma, config.logsumexp_penalty, bc_weight=config.bc_weight),
    )


PRESETS = leo.load_presets("crl")
recipe = leo.Recipe("crl", Settings, build, PRESETS, continuous=True, source=partial(run.replayed, fresh=False))

if __name__ == "__main__":
    leo.main(recipe)
