"""Auxiliary losses that distil an all-goals teacher into a student. `add_to` adds one to any objective's loss."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from leo import losses
from leo.agents.agent import Metrics, Progress, Ramp
from leo.agents.learner import Loss
from leo.agents.stream import Minibatch, Rows, Stream
from leo.checks import typed
from leo.losses.bounded import BoundedMask
from leo.losses.reduce import scale_gradient
from leo.nets import ActorCritic, Outputs
from leo.nets.bounded import select_bounded


class Cloning(eqx.Module):
    """Trains a student's policy and value on the teacher's greedy action and value for each sample's goal.

    Attributes:
        policy: The weight of `losses.policy_cloning_loss`.
        value: The weight of `losses.value_cloning_loss`.
        temperature: At 0 the target is the teacher's argmax; above 0, its softmax.
        schedule: Multiplies both weights.
    """

    policy: float = 0.1
    value: float = 0.0
    temperature: float = 0.0
    schedule: Ramp = eqx.field(default_factory=lambda: Ramp(1.0, 0.0))

    @typed
    def __call__(
        self,
        logits: Float[Array, "batch actions"],
        value: Float[Array, " batch"],
        teacher_q: Float[Array, "batch actions"],
        weight: Float[Array, " batch"] | None = None,
        bounded: BoundedMask = True,
    ) -> Float[Array, ""]:
        """The weighted sum of both losses, without `schedule`. `bounded` marks the samples with binary goals."""
        value = scale_gradient(value, losses.real_reward_weight(value[:, None], bounded)[:, 0])
        policy_loss = losses.policy_cloning_loss(logits, teacher_q, self.temperature, weight)
        return self.policy * policy_loss + self.value * losses.value_cloning_loss(value, teacher_q, weight)

    @typed
    def add_to(
        self,
        loss: Callable[[Any, Minibatch, Outputs], tuple[Array, Metrics]],
        rows: Rows,
        teacher_q: Float[Array, "*rows actions"],
        progress: Progress,
    ) -> tuple[Loss, Rows]:
        """Add this loss to `loss`, which must accept the network's outputs, and `teacher_q` to `rows`."""

        def combined_loss(network: Any, batch: Minibatch) -> tuple[Array, Metrics]:
            (target, teacher_q), outputs = batch.target, network.outputs(batch.obs, batch.goal)
            base_loss, metrics = loss(network, replace(batch, target=target), outputs)
            bounded = select_bounded(network.bounded, batch.goal)
            term = self(outputs.logits, outputs.value, teacher_q, batch.weight, bounded)
            return base_loss + self.schedule(progress) * term, metrics | {"cloning_loss": term}

        return combined_loss, replace(rows, target=(rows.target, teacher_q.reshape(len(rows.step), -1)))


class Distillation(eqx.Module):
    """Distils the teacher on one extra goal per sample, drawn uniformly from `stream.seen`.

    Without it a student is trained only on the commanded goals, which it mostly fails to achieve. A Q network regresses
    on the teacher's Q-values of all actions. An actor-critic clones the greedy action and its value.

    Attributes:
        weight: The schedule of the loss weight.
    """

    weight: Ramp

    @typed
    def add_to(
        self, loss: Loss, rows: Rows, teacher: Any, stream: Stream, progress: Progress, key: PRNGKeyArray
    ) -> tuple[Loss, Rows]:
        """Add this loss to `loss`, and its goals to `rows`. `teacher` needs the method `for_goal`."""
        if not (self.weight.start or self.weight.end):
            return loss, rows

        def combined_loss(network: Any, batch: Minibatch) -> tuple[Array, Metrics]:
            target, goal = batch.target
            base_loss, metrics = loss(network, replace(batch, target=target))
            (logits, value), q = network.outputs(batch.obs, goal), teacher.for_goal(batch.obs, goal)
            bounded = select_bounded(network.bounded, goal)
            if isinstance(network, ActorCritic):
                term = Cloning(policy=1.0, value=1.0)(logits, value, q, batch.weight, bounded)
            else:
                logits = scale_gradient(logits, losses.real_reward_weight(value[:, None], bounded))
                term = losses.natural_loss(logits, q, batch.weight, bounded)
            return base_loss + self.weight(progress) * term, metrics | {"distillation_loss": term}

        goal = jax.random.choice(key, len(stream.seen), rows.goal.shape, p=stream.seen.astype(float))
        return combined_loss, replace(rows, target=(rows.target, goal))
