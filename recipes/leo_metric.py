"""LEO for continuous actions, with values that all goals share: distances between embeddings of states and goals."""

from dataclasses import replace
from functools import partial
from typing import Self

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

import leo
from leo import agents, nets, run
from leo.agents import Goals, Metrics, Policy, Progress, Stream


class LeoMetric(agents.Agent):
    """Each transition updates the values of all goals, and the actor for one goal."""

    learner: agents.Learner[nets.FactoredValues]
    objective: agents.AllGoalsMetric
    explore: agents.ActionNoise

    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, None]:
        return self.explore(self.learner.network.act(obs, goal), progress, key), None

    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        keys = jax.random.split(key, 3)
        goal_indices = self.objective.columns(stream, keys[0])
        rows = self.objective.rows(self.learner.network, stream, goal_indices, keys[1])
        loss = partial(self.objective.loss, columns=goal_indices)
        learner, metrics = self.learner.fit(loss, stream, rows, progress, keys[2])
        return replace(self, learner=learner), metrics

    def policies(self, progress: Progress) -> dict[str, Policy]:
        return {"actor": agents.Deterministic(self.learner.network.act)}

    def values(self, obs: PyTree) -> Array:
        return self.learner.network.values(obs)


class Settings(run.ReplayOptions, run.FactoredOptions, run.ActorOptions, leo.Settings):
    """LEO for continuous actions, with values that are distances."""

    help_section = leo.settings.Section.OBJECTIVE

    td_lambda: run.Fraction = 0.9
    """λ of the returns."""
    expectile: run.Fraction = 0.9
    """Expectile of the returns that the values are fitted to. 0.5 is the mean."""
    arrival_weight: run.Fraction = 0.0
    """Extra weight of an achieved goal in the value loss, as a fraction of the number of goals."""
    near_goals: run.Fraction = 0.0
    """Fraction of the actor's samples whose goal is a nearby one, not a uniform one."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> LeoMetric:
    if not task.goals.bounded:
        raise leo.UsageError(
            "leo_metric learns distances to goals, so it needs binary goals. leo_td3 takes real rewards."
        )

    goals = nets.GoalFeatures(len(task.goals), task.goals.features)
    network = nets.FactoredValues(
        config.make_trunk, task.example_obs, goals, task.env.num_actions, config.rank, key=key
    )
    loss_options = config.model_dump(
        include={"expectile", "action_penalty", "bc_weight", "arrival_weight", "near_goals"}
    )
    return LeoMetric(
        learner=config.make_learner(network, config.updates),
        objective=agents.AllGoalsMetric(config.gamma, config.td_lambda, **loss_options),
        explore=agents.ActionNoise(config.noise),
    )


PRESETS = leo.load_presets("leo_metric")
recipe = leo.Recipe("leo_metric", Settings, build, PRESETS, continuous=True, source=partial(run.replayed, fresh=False))

if __name__ == "__main__":
    leo.main(recipe)
