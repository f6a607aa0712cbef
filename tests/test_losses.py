import doctest

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest
import rlax
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from leo import losses

seeds = st.integers(0, 2**31)


def sample_arrays(seed, *shapes):
    random = np.random.default_rng(seed)
    return [random.random(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("module", [losses.values, losses.returns, losses.td])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


@given(seeds)
def test_all_goals_loss_and_gradient_equal_a_loop_of_rlax_q_learning(seed):
    q, next_q, reward, discount = sample_arrays(seed, (6, 4, 3), (6, 4, 3), (6, 4), (6, 4))
    action = np.random.default_rng(seed).integers(3, size=6)

    def compute_expected(q):
        errors = [
            jax.vmap(rlax.q_learning)(q[:, g], action, reward[:, g], discount[:, g], next_q[:, g]) for g in range(4)
        ]
        return sum((0.5 * error**2).mean() for error in errors) / 4

    actual = jax.value_and_grad(losses.all_goals_loss)(q, action, reward, discount, next_q)
    for a, b in zip(actual, jax.value_and_grad(compute_expected)(jnp.asarray(q)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


@given(seeds, st.sampled_from([0, 0.5, 1, "array"]))
def test_lambda_returns_and_advantages_equal_rlax(seed, lambda_):
    reward, discount, values, trace = sample_arrays(seed, 7, 7, 8, 7)
    lambda_ = trace if lambda_ == "array" else lambda_
    lambda_array = lambda_ * np.ones(7, np.float32)
    expected = rlax.lambda_returns(reward, discount, values[1:], lambda_array)
    np.testing.assert_allclose(losses.lambda_returns(reward, discount, values[1:], lambda_), expected, atol=1e-5)
    expected = rlax.truncated_generalized_advantage_estimation(reward, discount, lambda_array, values)
    actual = losses.generalised_advantages(reward, discount, values[:-1], values[1:], lambda_)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_second_last_step_bootstraps_from_its_own_next_state(strict):
    returns = losses.lambda_returns(jnp.zeros(3), jnp.ones(3), jnp.array([0.2, 0.3, 0.9]), 0)
    np.testing.assert_allclose(returns, [0.2, 0.3, 0.9])


def test_td_error_trace_decays_with_the_steps_that_the_next_transition_loses(strict):
    value, one_step_target = jnp.array([0.5, 0.5, 0.5, 0.5, 0.0]), jnp.array([0.0, 1.0, 0.45, 0.0, 0.0])
    np.testing.assert_allclose(
        losses.td_error_trace(value, one_step_target, 0.9)[:-1], np.exp([0, -1, -10, 0]), rtol=1e-5
    )
    assert losses.td_error_trace(value, one_step_target, 1.0)[:-1].tolist() == [1, 0, 0, 1]


def test_sample_and_goal_weights(strict):
    q, target = jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.zeros((2, 2))
    assert losses.chosen_action_loss(q, target) == 3.75
    assert losses.chosen_action_loss(q, target, jnp.array([True, False])) == 1.25
    assert losses.chosen_action_loss(q, target, goal_weight=jnp.array([0.0, 5.0])) == 5
    assert losses.chosen_action_loss(q, target, jnp.array([0, 1]), jnp.array([1, 0])) == 4.5
    assert losses.chosen_action_loss(q, target, jnp.zeros(2)) == 0


def test_the_gradient_of_cross_entropy_is_the_error(strict):
    gradient = jax.grad(losses.chosen_action_cross_entropy)(jnp.zeros((1, 2)), jnp.array([[1.0, 0.25]]))
    np.testing.assert_allclose(gradient, [[-0.25, 0.125]])


@given(seeds)
def test_td_loss_gradient_equals_its_equation(seed):
    logit, target, value = sample_arrays(seed, (6, 4), (6, 4), (6, 4))
    q = special.expit(logit := logit - 2)
    expected = (q - np.maximum(target - 0.85 * np.maximum(value - q, 0), 0)) / np.sqrt(value + 0.01) / 24
    np.testing.assert_allclose(jax.grad(losses.all_goals_td_loss)(logit, target, value), expected, atol=1e-6)


def test_td_loss_of_real_reward_goals_is_unweighted_and_unclipped(strict):
    logit, target, value = jnp.array([[-3.0, 20.0]]), jnp.array([[-1.0, 18.0]]), jnp.array([[1.0, 20.0]])
    gradient = jax.grad(losses.all_goals_td_loss)(logit, target, value, bounded=False, action_gap=0.25)
    np.testing.assert_allclose(gradient, np.array([[-3 + 2, 20 - 18]]) / 2)


def test_td_loss_treats_each_goal_of_a_mixed_set_by_its_kind(strict):
    logit, target, value = (jnp.array([[x] * 4 + [y]]) for x, y in ((0.0, -20.0), (0.25, -22.0), (0.24, -20.0)))
    gradient = jax.grad(losses.all_goals_td_loss)(logit, target, value, bounded=(True,) * 4 + (False,))
    binary, real = (0.5 - 0.25) / np.sqrt(0.25), 2 * np.sqrt(4 / 1) / 20**2
    np.testing.assert_allclose(gradient, np.array([[binary] * 4 + [real]]) / 5, rtol=1e-6)


def test_feature_gradient_of_a_mixed_set_is_independent_of_the_reward_scale():
    features, weight, target = sample_arrays(0, (8, 16), (16, 513), (8, 513))
    bounded = np.arange(513) < 512

    def compute_gradient(reward_scale):
        scale = np.where(bounded, 1, reward_scale).astype("f")
        value = losses.to_value(features @ weight * scale, bounded)
        return jax.grad(lambda x: losses.all_goals_td_loss(x @ weight * scale, target * scale, value, bounded=bounded))(
            features
        )

    np.testing.assert_allclose(compute_gradient(1000), compute_gradient(1), rtol=1e-4)


def test_value_scale_ignores_the_samples_of_binary_goals(strict):
    value, bounded = jnp.array([[1.0], [7.0], [0.5]]), jnp.array([[False], [False], [True]])
    assert losses.value_scale(value, bounded).tolist() == [[5], [5], [1]]
    assert (losses.value_scale(value / 100, bounded) == 1).all()


def test_cql_loss_equals_its_equation():
    (logits,), action = sample_arrays(0, (5, 4, 3)), np.array([0, 2, 1, 1, 0])
    expected = special.logsumexp(logits, axis=-1) - logits[np.arange(5), :, action]
    assert losses.cql_loss(logits, action, np.arange(5) < 2) == pytest.approx(expected[:2].mean())


@given(seeds)
def test_ppo_losses_equal_rlax(seed):
    new, old, advantage, logits = sample_arrays(seed, 9, 9, 9, (9, 4))
    normalised = (advantage - advantage.mean()) / advantage.std()
    expected = rlax.clipped_surrogate_pg_loss(np.exp(new - old), normalised, 0.2)
    np.testing.assert_allclose(losses.ppo_policy_loss(new, old, advantage, 0.2), expected, atol=1e-5)
    np.testing.assert_allclose(losses.entropy(logits), -rlax.entropy_loss(logits, np.ones(9)), atol=1e-5)


def test_hand_worked_value_and_cloning_losses(strict):
    one, logits, teacher = jnp.ones(1), jnp.log(jnp.array([[0.25, 0.75]])), jnp.array([[0.5, 0.1]])
    assert losses.clipped_value_loss(one, 0 * one, one, 0.2) == pytest.approx(0.32)
    assert losses.policy_cloning_loss(logits, teacher) == pytest.approx(np.log(4))
    soft = 1 / (1 + np.exp(-2))
    assert losses.policy_cloning_loss(logits, teacher, 0.2) == pytest.approx(
        soft * np.log(4) + (1 - soft) * np.log(4 / 3)
    )
    assert losses.value_cloning_loss(one, teacher) == pytest.approx(0.125)


@pytest.mark.parametrize(
    "loss",
    [
        lambda q, x: losses.all_goals_loss(q[None], jnp.zeros(1, int), q[:1], q[:1], x[None]),
        lambda q, x: losses.chosen_action_loss(q, x),
        lambda q, x: losses.chosen_action_cross_entropy(q, x),
        lambda q, x: (q * losses.lambda_returns(q, q, x, 0.5)).sum(),
        lambda q, x: losses.clipped_value_loss(q, x, 3 * x, 0.2),
        lambda q, x: losses.ppo_policy_loss(q, x, x, 0.2),
        lambda q, x: losses.policy_cloning_loss(q, x, 0.5),
        lambda q, x: losses.value_cloning_loss(q[0], x),
        lambda q, x: losses.all_goals_td_loss(q, x, x),
        lambda q, x: losses.all_goals_td_loss(q, x, 9 * x, bounded=(True, True, False)),
    ],
)
def test_no_gradient_reaches_targets_or_teachers(loss):
    output_gradient, target_gradient = jax.grad(loss, (0, 1))(*sample_arrays(0, (3, 3), (3, 3)))
    assert output_gradient.any() and not target_gradient.any()


def test_transposed_values_raise_a_shape_error():
    q, reward = np.zeros((2, 3, 5)), np.zeros((2, 5))
    with pytest.raises(jaxtyping.TypeCheckError, match="goals=3"):
        losses.all_goals_loss(q, np.zeros(2, int), reward, reward, q)
