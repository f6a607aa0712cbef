"""Dual LEO (PQN): a LEO network and a UVFA learn from one stream, and the agent acts on a mix of their values."""

from dataclasses import replace
from typing import Self

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

import leo
from leo import agents, nets, run
from leo.agents import Goals, Greedy, Metrics, Policy, Progress, Stream


class DualLeoPQN(agents.Agent):
    """LEO learns hard goals first. Acting on the mix then gives the UVFA successful episodes to learn from."""

    teacher: agents.Learner[nets.AllGoalsNetwork]
    teacher_objective: agents.AllGoalsTD
    student: agents.Learner[nets.GoalQ]
    objective: agents.GoalTD
    distillation: agents.Distillation
    mix: agents.Mix
    explore: agents.EpsilonGreedy

    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, Array]:
        leo_q, values = self.teacher.network.for_goal_and_values(obs, goal)
        return self.explore(self.mix(leo_q, self.student.network(obs, goal), progress), progress, key), values

    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        keys, leo_network = jax.random.split(key, 4), self.teacher.network
        rows = self.objective.rows(self.student.network, stream, keys[0])
        loss, rows = self.distillation.add_to(self.objective.loss, rows, leo_network, stream, progress, keys[3])
        student, metrics = self.student.fit(loss, stream, rows, progress, keys[1])
        rows = self.teacher_objective.rows(leo_network, stream, values=stream.notes)
        teacher, leo_metrics = self.teacher.fit(self.teacher_objective.loss, stream, rows, progress, keys[2])
        metrics |= {f"leo/{name}": value for name, value in leo_metrics.items()}
        return replace(self, teacher=teacher, student=student), metrics

    def policies(self, progress: Progress) -> dict[str, Policy]:
        leo_q, uvfa_q = self.teacher.network.for_goal, self.student.network
        mixed_q = agents.MixedQ(leo_q, uvfa_q, self.mix, progress)
        return {"both": Greedy(mixed_q), "leo": Greedy(leo_q), "uvfa": Greedy(uvfa_q)}

    def values(self, obs: PyTree) -> Array:
        return self.teacher.network.values(obs)


class Settings(run.DualOptions, run.MixOptions, run.EpsilonOptions, run.QOptions, leo.Settings):
    """Dual LEO (PQN). Settings without the prefix `teacher.` configure the UVFA."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> DualLeoPQN:
    keys, goals = jax.random.split(key, 4), nets.GoalFeatures(len(task.goals), task.goals.features)
    obs, bounded = task.example_obs, task.goals.bounded_mask
    trunk = config.teacher.make_trunk(obs, keys[0], memory=config.memory, name="teacher")
    teacher = nets.AllGoalsQ(trunk, *task.sizes, bounded=bounded, **config.teacher.head_options, key=keys[1])
    trunk = config.make_trunk(goals.join(obs), keys[2], memory=config.memory)
    student = nets.GoalQ(trunk, goals, task.env.num_actions, bounded=bounded, **config.head_options, key=keys[3])
    return DualLeoPQN(
        teacher=config.teacher.make_learner(teacher, config.updates),
        teacher_objective=agents.AllGoalsTD(config.teacher.gamma, **config.teacher.td_options),
        student=config.make_learner(student, config.updates),
        objective=agents.GoalTD(config.gamma, **config.td_options),
        distillation=agents.Distillation(config.distillation_weight),
        mix={"linear": agents.LinearMix(config.leo_share), "max": agents.MaxMix(), "min": agents.MinMix()}[config.mix],
        explore=agents.EpsilonGreedy(config.epsilon),
    )


PRESETS = leo.load_presets("dual_leo_pqn")
recipe = leo.Recipe("dual_leo_pqn", Settings, build, PRESETS, source=run.replayed)

if __name__ == "__main__":
    leo.main(recipe)
