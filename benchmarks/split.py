"""Where an update's time goes. Each part is compiled and timed on its own, so the parts only roughly add up."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import timing

from leo.agents import Agent, Learner, Rows
from leo.envs import Task
from leo.nets import trainable
from leo.run import RandomPolicy, Recipe, Settings
from leo.settings import make_rollout

KEY = jax.random.key(0)
_OPTIMIZER_STEPS = 8


class _RandomAgent(Agent):
    policy: RandomPolicy

    def act(self, obs: Any, goal: Any, progress: Any, key: Any) -> Any:
        return self.policy(obs, goal, key), None

    def learn(self, stream: Any, progress: Any, key: Any) -> Any:
        return self, {}

    def policies(self, progress: Any) -> Any:
        return {"random": self.policy}


class _TargetsOnly(eqx.Module):
    """Replaces a learner: it forces the targets to be computed, and counts the gradient steps that it skips."""

    network: Any
    steps: Callable[[int], int]

    def fit(self, loss: Any, stream: Any, rows: Rows, progress: Any, key: Any) -> Any:
        return replace(self, network=None), {"rows": rows, "steps": self.steps(len(rows.step))}


def time_parts(recipe: Recipe, task: Task, settings: Settings) -> dict[str, float]:
    """Seconds of one update, by part."""
    agent, rollout = eqx.filter_jit(lambda: recipe.build(task, settings, KEY))(), make_rollout(task, settings)
    collect = eqx.filter_jit(
        lambda actors, record: rollout.collect(_RandomAgent(RandomPolicy(task)), actors, record, 0.0, KEY)
    )
    state = rollout.start()
    for _ in range(1 + 128 // rollout.length):  # until episodes end at their usual rate
        state = collect(*state)[:2]
    environment, (*_, stream) = timing.time_call(collect, *state)

    acting, (action, notes) = timing.time_call(
        lambda a, s: jax.lax.map(lambda x: a.act(*x, 0.0, KEY), (s.obs, s.goal)), agent, stream, repeats=1
    )
    stream = replace(stream, action=action, notes=notes)
    learning, _ = timing.time_call(lambda a, s: a.learn(s, 0.0, KEY), agent, stream, repeats=1)

    learners = {name: x for name, x in vars(agent).items() if isinstance(x, Learner)}
    without_learning = replace(
        agent,
        **{
            name: _TargetsOnly(x.network, lambda n, x=x: x.epochs * x.count_minibatches(n))
            for name, x in learners.items()
        },
    )
    targets, metrics = timing.time_call(lambda a, s: a.learn(s, 0.0, KEY)[1], without_learning, stream)
    steps = {name: metrics["leo/steps" if name == "teacher" else "steps"] for name in learners}
    optimiser = sum(steps[name] * _time_optimizer_step(learner) for name, learner in learners.items())
    gradient = learning - targets - optimiser
    return {
        "environment": environment,
        "acting": acting,
        "targets": targets,
        "gradient": gradient,
        "optimiser": optimiser,
    }


def _time_optimizer_step(learner: Learner) -> float:
    def run(learner: Learner, grads: Any, count: jax.Array) -> Any:
        def step(_: Any, carry: Any) -> Any:
            # The barrier keeps XLA from computing the gradient's norm only once.
            arrays, grads = jax.lax.optimization_barrier(carry)
            return eqx.filter(eqx.combine(arrays, learner).apply(grads, 0.0), eqx.is_array), grads

        return jax.lax.fori_loop(0, count, step, (eqx.filter(learner, eqx.is_array), grads))[0]

    grads = jax.tree.map(lambda x: 1e-3 + 0 * x, eqx.filter(learner.network, trainable(learner.network)))
    baseline, total = (timing.time_call(run, learner, grads, jnp.array(1 + n))[0] for n in (0, _OPTIMIZER_STEPS))
    return (total - baseline) / _OPTIMIZER_STEPS
