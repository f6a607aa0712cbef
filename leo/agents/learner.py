"""A network, its optimizer, and the minibatch loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from leo.agents.agent import Metrics, Progress, Ramp
from leo.agents.stream import Minibatch, Rows, Stream
from leo.checks import UsageError, require_positive, typed
from leo.fields import RecurrentObs
from leo.nets import Network, trainable
from leo.nets.network import require_pure

# These apply when minibatch_size is None.
_MAX_BATCH_SIZE, _MIN_BATCH_SIZE, _MIN_GRADIENT_STEPS = 1024, 32, 400

Loss = Callable[[Any, Minibatch], tuple[Float[Array, ""], Metrics]]


class Learner[Net: Network](eqx.Module):
    """A network with its optimizer state, trained on any loss.

    Args:
        network: The network to train.
        optimizer: Any Optax transformation.
        minibatch_size: Samples in a gradient step. A remainder is spread over the minibatches. None means up to 1,024.
            With a recurrent network, minibatches consist of whole sequences.
        epochs: Passes over each stream.
        schedule: Multiplies the optimizer's updates, as a function of the run's progress. By default it is 1.
        updates: The number of streams in the run. If it is given and `minibatch_size` is None, minibatches shrink to
            as few as 32 samples, so that a short run still has 400 gradient steps.
    """

    network: Net
    opt_state: PyTree
    optimizer: optax.GradientTransformation = eqx.field(static=True)
    minibatch_size: int | None = eqx.field(static=True)
    epochs: int = eqx.field(static=True)
    schedule: Ramp
    updates: int | None = eqx.field(static=True)

    @typed
    def __init__(
        self,
        network: Net,
        optimizer: optax.GradientTransformation,
        minibatch_size: int | None = None,
        epochs: int = 1,
        schedule: Ramp | None = None,
        updates: int | None = None,
    ) -> None:
        require_positive(minibatch_size=_MAX_BATCH_SIZE if minibatch_size is None else minibatch_size, epochs=epochs)
        require_pure(network)
        self.network, self.optimizer, self.minibatch_size, self.epochs = network, optimizer, minibatch_size, epochs
        self.opt_state = optimizer.init(eqx.filter(network, trainable(network)))
        self.schedule, self.updates = schedule or Ramp(1.0, 1.0), updates

    @typed
    def fit(
        self, loss: Loss, stream: Stream, rows: Rows, progress: Progress, key: PRNGKeyArray
    ) -> tuple[Self, Metrics]:
        """Take gradient steps on shuffled minibatches of `rows`. The metrics are means over those steps."""
        sample_count, step_count = len(rows.step), len(stream.goal)
        length = step_count if isinstance(stream.obs, RecurrentObs) and sample_count % step_count == 0 else 1
        sequence_count = sample_count // length  # samples are ordered by time, so a sequence's are this far apart
        minibatch_count = min(self.count_minibatches(sample_count), sequence_count)
        size, keys = -(-sequence_count // minibatch_count), jax.random.split(key, self.epochs)
        order = jax.vmap(lambda key: jax.random.permutation(key, minibatch_count * size))(keys)
        arrays, static = eqx.partition(self, eqx.is_array)

        def fit_minibatch(arrays: Self, sequences: Array) -> tuple[Self, Metrics]:
            indices = ((sequences % sequence_count)[:, None] + sequence_count * jnp.arange(length)[None]).ravel()
            samples = jax.tree.map(lambda x: x[indices], rows)
            weight = jnp.where((sequences < sequence_count).repeat(length), samples.weight, 0)  # the rest is padding
            minibatch = stream.take(replace(samples, weight=weight), length)
            learner, metrics = eqx.combine(arrays, static).step(loss, minibatch, progress)
            return eqx.filter(learner, eqx.is_array), metrics

        arrays, metrics = jax.lax.scan(fit_minibatch, arrays, order.reshape(-1, size))
        return eqx.combine(arrays, static), jax.tree.map(jnp.mean, metrics)

    def count_minibatches(self, sample_count: int) -> int:
        """The number of gradient steps in one pass over `sample_count` samples."""
        if self.minibatch_size is None:
            min_count = -(-_MIN_GRADIENT_STEPS // (self.updates * self.epochs)) if self.updates else 1
            return max(-(-sample_count // _MAX_BATCH_SIZE), min(min_count, sample_count // _MIN_BATCH_SIZE))
        if self.minibatch_size > sample_count:
            raise UsageError(
                f"minibatch_size is {self.minibatch_size}, but a rollout gives only {sample_count} samples. "
                "Lower minibatch_size, or raise num_envs or rollout_length."
            )
        return sample_count // self.minibatch_size

    @typed
    def step(self, loss: Loss, minibatch: Minibatch, progress: Progress) -> tuple[Self, Metrics]:
        """One gradient step. Input statistics are updated first, outside the gradient."""
        network = self.network.track(minibatch.obs, minibatch.goal)
        params, frozen = eqx.partition(network, trainable(network))
        compute_gradient = jax.value_and_grad(lambda params: loss(eqx.combine(params, frozen), minibatch), has_aux=True)
        (value, metrics), grads = compute_gradient(params)
        learner = eqx.tree_at(lambda learner: learner.network, self, network)
        return learner.apply(grads, progress), {"loss": value, **metrics}

    @typed
    def apply(self, grads: PyTree, progress: Progress) -> Self:
        """Apply the optimizer to `grads`, the gradients of the network's trainable arrays."""
        params = eqx.filter(self.network, trainable(self.network))
        updates, opt_state = self.optimizer.update(grads, self.opt_state, params)
        network = eqx.apply_updates(self.network, optax.tree.scale(self.schedule(progress), updates))
        return eqx.tree_at(lambda learner: (learner.network, learner.opt_state), self, (network, opt_state))
