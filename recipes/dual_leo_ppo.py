"""Dual LEO (PPO): PPO acts, a LEO network learns from its stream, and PPO clones LEO's greedy action."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

import leo
from leo import agents, nets, run
from leo.agents import Goals, Greedy, Metrics, Policy, Progress, Sampled, Stream


class Notes(NamedTuple):
    policy: agents.PolicyNotes
    teacher_q: Array  # for the commanded goal
    values: Array  # the teacher's, for every goal


class DualLeoPPO(agents.Agent):
    """The student learns on-policy, and clones the teacher as it was before this update."""

    teacher: agents.Learner[nets.AllGoalsNetwork]
    teacher_objective: agents.AllGoalsTD
    student: agents.Learner[nets.ActorCritic]
    objective: agents.PPO
    distillation: agents.Distillation
    cloning: agents.Cloning

    def act(self, obs: PyTree, goal: Goals, progress: Progress, key: PRNGKeyArray) -> tuple[Array, Notes]:
        action, notes = self.objective.act(self.student.network, obs, goal, key)
        return action, Notes(notes, *self.teacher.network.for_goal_and_values(obs, goal))

    def learn(self, stream: Stream, progress: Progress, key: PRNGKeyArray) -> tuple[Self, Metrics]:
        keys, on_policy = jax.random.split(key, 3), stream.played()
        rows = self.objective.rows(self.student.network, on_policy, on_policy.notes.policy)
        loss, rows = self.cloning.add_to(self.objective.loss, rows, on_policy.notes.teacher_q, progress)
        loss, rows = self.distillation.add_to(loss, rows, self.teacher.network, on_policy, progress, keys[0])
        student, metrics = self.student.fit(loss, on_policy, rows, progress, keys[1])
        rows = self.teacher_objective.rows(self.teacher.network, stream, stream.notes.values)
        teacher, leo_metrics = self.teacher.fit(self.teacher_objective.loss, stream, rows, progress, keys[2])
        metrics |= {f"leo/{name}": value for name, value in leo_metrics.items()}
        return replace(self, teacher=teacher, student=student), metrics

    def policies(self, progress: Progress) -> dict[str, Policy]:
        return {"uvfa": Sampled(self.student.network.logits), "leo": Greedy(self.teacher.network.for_goal)}

    def values(self, obs: PyTree) -> Array:
        return self.teacher.network.values(obs)


class Settings(run.DualOptions, run.CloningOptions, run.PPOOptions, leo.Settings):
    """Dual LEO (PPO). Settings without the prefix `teacher.` configure PPO."""


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> DualLeoPPO:
    keys, goals = jax.random.split(key, 4), nets.GoalFeatures(len(task.goals), task.goals.features)
    obs, bounded = task.example_obs, task.goals.bounded_mask
    trunk = config.teacher.make_trunk(obs, keys[0], memory=config.memory, name="teacher")
    teacher = nets.AllGoalsQ(trunk, *task.sizes, bounded=bounded, **config.teacher.head_options, key=keys[1])
    trunk = config.make_trunk(goals.join(obs), keys[2], memory=config.memory)
    student = nets.ActorCritic(trunk, goals, task.env.num_actions, bounded=bounded, **config.head_options, key=keys[3])
    return DualLeoPPO(
        teacher=config.teacher.make_learner(teacher, config.updates),
        teacher_objective=agents.AllGoalsTD(config.teacher.gamma, **config.teacher.td_options),
        student=config.make_learner(student, config.updates),
        objective=agents.PPO(config.gamma, config.gae_lambda, config.clip, config.entropy_weight, config.value_weight),
        distillation=agents.Distillation(config.distillation_weight),
        cloning=agents.Cloning(**config.cloning_options),
    )


PRESETS = leo.load_presets("dual_leo_ppo")
recipe = leo.Recipe("dual_leo_ppo", Settings, build, PRESETS, source=run.replayed)

if __name__ == "__main__":
    leo.main(recipe)
