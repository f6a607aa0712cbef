import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import KEY, TINY, assert_close

import leo
from leo import agents, backend, nets
from leo.settings import make_task


def compute_updates(optimizer, grads):
    def step(state, grad):
        return optimizer.update(grad, state)[::-1]

    return jax.lax.scan(step, optimizer.init(jax.tree.map(lambda x: x[0], grads)), grads)[1]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping_equals_optax(limit, target):
    grads = {"a": jnp.array([3.0, 0.0]), "b": jnp.array(4.0), "large": 0.05 * jax.random.normal(KEY, (3, 50, 40))}
    with backend.kernel_target(target):
        actual = agents.clip_norm(limit).update(grads, optax.EmptyState())[0]
    assert_close(actual, optax.clip_by_global_norm(limit).update(grads, optax.EmptyState())[0])


def numpy_soap(grads, rate, refresh):
    """For [step, rows, width] gradients. The first moment stays unrotated here, as in the paper."""
    width = grads.shape[-1]
    mu, nu, covariance, basis = 0 * grads[0], 0 * grads[0], np.zeros((width, width)), np.eye(width)
    for t, grad in enumerate(grads, 1):
        if t % refresh == 1:
            covariance = 0.95 * covariance + grad.T @ grad
            new = np.linalg.qr(covariance @ basis)[0]
            nu, basis = nu @ (basis.T @ new) ** 2, new
        mu, nu = 0.9 * mu + 0.1 * grad, 0.99 * nu + 0.01 * (grad @ basis) ** 2
        yield -rate * (mu @ basis / (1 - 0.9**t) / np.sqrt(nu / (1 - 0.99**t))) @ basis.T


@pytest.mark.parametrize("refresh", [10, 4])
def test_soap_equals_a_numpy_loop_along_either_axis_and_adam_elsewhere(refresh):
    grads = np.random.default_rng(0).normal(size=(25, 12, 4)).astype("f")
    others = {"bias": grads[:, 0], "no hidden axis": grads[..., :3]}
    tree = {"last": grads, "first": grads.swapaxes(1, 2), "head": grads.reshape(25, 2, 6, 4), "others": others}
    steps = compute_updates(agents.soap(0.1, 4, refresh=refresh), tree)
    expected = np.array(list(numpy_soap(grads.astype(float), 0.1, refresh)))
    for actual in (steps["last"], steps["first"].swapaxes(1, 2), steps["head"].reshape(grads.shape)):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert_close(steps["others"], compute_updates(optax.adam(0.1, b2=0.99, eps=1e-10), others))


@pytest.mark.parametrize("scale", [0, 1e-15, 1e10])
def test_soap_takes_bounded_steps_on_extreme_gradients_of_rank_one(scale):
    steps = compute_updates(agents.soap(0.1, 4), jnp.full((25, 6, 4), scale, float))
    assert np.abs(steps).max() <= (1 if scale else 0)


def test_weight_decay_shrinks_weights_and_no_bias():
    recipe = leo.run.find_recipe("leo_pqn")
    settings = recipe.configure(**TINY, learning_rate=0.5, weight_decay=0.2)
    learner = recipe.build(make_task(settings), settings, KEY).learner
    after = learner.apply(jax.tree.map(jnp.zeros_like, learner.network), 0.0).network
    assert_close(after.head.weight, 0.9 * learner.network.head.weight)
    assert_close(after.head.bias, jnp.full_like(after.head.bias, np.log(0.02 / 0.98)))
    assert_close(after.trunk.activation.scale, learner.network.trunk.activation.scale)


def test_soap_does_not_rotate_the_head_bias_when_the_goal_count_equals_the_width():
    head = nets.AllGoalsHead(6, 6, 3, key=KEY)
    grads = jax.tree.map(lambda x: jax.random.normal(KEY, (5, *x.shape)), head)
    expected = compute_updates(optax.adam(0.1, b2=0.99, eps=1e-10), grads)
    actual = compute_updates(agents.soap(0.1), grads)
    assert_close(actual.bias, expected.bias)
    assert not np.allclose(actual.weight, expected.weight, atol=1e-2)


def test_the_quick_minibatch_follows_a_small_rollout():
    settings = leo.run.find_recipe("leo_pqn").configure(**TINY | {"minibatch_size": None, "steps": 1e6})
    learner = leo.run.find_recipe("leo_pqn").build(make_task(settings), settings, KEY).learner
    assert [learner.count_minibatches(rows) for rows in (1, 256, 1024, 2047, 4096)] == [1, 1, 1, 2, 4]


def test_a_short_run_gets_smaller_minibatches():
    def steps(updates, rows):
        return agents.Learner(nets.Network(), optax.sgd(1.0), updates=updates).count_minibatches(rows)

    assert [steps(49, 1024), steps(1, 1024), steps(400, 1024), steps(49, 8)] == [9, 32, 1, 1]


def test_soap_takes_its_axes_from_the_network():
    mlp = eqx.nn.MLP(30, 12, 20, 2, key=KEY)
    network = nets.AllGoalsQ(nets.VectorTrunk(mlp, jnp.ones(30)), 7, 3, dueling=True, key=KEY)
    learner = agents.Learner(network, agents.make_optimizer("soap", weight_decay=0))
    shapes = [x.shape for x in jax.tree.leaves(eqx.filter(network, eqx.is_array))]
    rotated = {
        shape: len(preconditioner.basis)
        for shape, preconditioner in zip(shapes, learner.opt_state[0].preconditioners, strict=True)
        if preconditioner
    }
    assert rotated == {(20, 30): 20, (20, 20): 20, (12, 20): 12, (3, 7, 12): 12, (12, 7): 12}
    with pytest.raises(leo.UsageError, match="no weight has an axis of length 256"):
        agents.Learner(network, agents.soap(1e-3, 256))
