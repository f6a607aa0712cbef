"""The off-policy actor-critic agent of the continuous-action recipes."""

from dataclasses import replace
from typing import Self

import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo.agents.agent import Agent, Goals, Metrics, Policy, Progress
from leo.agents.learner import Learner
from leo.agents.objectives.td3 import TD3
from leo.agents.policies import ActionNoise, Deterministic
from leo.agents.relabel import Relabeller
from leo.agents.stream import Stream
from leo.nets import WithTarget


class OffPolicy(Agent):
    """An actor and its critics, trained off-policy.

    Attributes:
        learner: Trains a `Control` with a target network.
        objective: Computes the targets and the loss.
        explore: The exploration noise.
        relabeller: Selects the goals for each transition of a `GoalControl`. An `AllGoalsControl` needs none.
    """

    learner: Learner[WithTarget]
    objective: TD3
    explore: ActionNoise
    relabeller: Relabeller | None = None

    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, None]:
        return self.explore(self.learner.network.online.act(obs, goal), progress, key), None

    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        label_key, noise_key, fit_key = jax.random.split(key, 3)
        if self.relabeller is None:
            rows = self.objective.all_goals_rows(stream, noise_key)
        else:
            rows = self.objective.rows(stream, self.relabeller(stream, label_key), noise_key)
        learner, metrics = self.learner.fit(self.objective.loss, stream, rows, progress, fit_key)
        return replace(self, learner=learner), metrics

    def policies(self, progress: Progress) -> dict[str, Policy]:
        return {"actor": Deterministic(self.learner.network.online.act)}

    def values(self, obs: PyTree) -> Float[Array, "batch goals"]:
        return self.learner.network.online.values(obs) if self.relabeller is None else super().values(obs)
