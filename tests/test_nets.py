import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, assert_close

import leo.fields
from leo import UsageError, backend, nets
from leo.nets import MultiHot, OneHot

RANDOM = np.random.default_rng(0)


def perturb_params(module):
    """Add noise to every parameter, so that no zero bias or unit scale hides a bug."""
    params, rest = eqx.partition(module, nets.trainable(module))
    random = np.random.default_rng(1)
    return eqx.combine(jax.tree.map(lambda x: x + 0.1 * random.normal(size=x.shape).astype("f"), params), rest)


def compute_value_and_gradient(module, read):
    return eqx.filter_jit(lambda m: (read(m), eqx.filter_grad(lambda m: jnp.sin(read(m)).mean())(m)))(module)


def sample_observations(rows):
    flags = np.stack([RANDOM.permutation(4 * 5 * 3)[:4] for _ in range(rows)])
    return {
        "blocks": OneHot(jnp.asarray(RANDOM.integers(-1, 6, (rows, 4, 5))), 6),
        "items": OneHot(jnp.asarray(RANDOM.integers(-1, 3, (rows, 4, 5))), 3),
        "mobs": MultiHot(jnp.asarray(np.where(RANDOM.random(flags.shape) < 0.3, -1, flags)), (4, 5, 3)),
        "heat": jnp.asarray(RANDOM.normal(size=(rows, 4, 5, 2)), float),
        "counts": OneHot(jnp.asarray(RANDOM.integers(-1, 100, (rows, 3))), 100),
        "speed": jnp.asarray(RANDOM.normal(size=(rows, 2)), float),
    }


@pytest.mark.parametrize(
    "action",
    [RANDOM.integers(9, size=300), np.full(300, 4), np.where(RANDOM.random(300) < 0.7, 8, np.arange(300) % 8), [3]],
    ids=["uniform", "all the same", "skewed", "one sample"],
)
@pytest.mark.parametrize("terms, dense, rank", [(False, False, 0), (True, False, 5), (True, True, 5)])
def test_each_forward_path_of_the_head_equals_indexing_the_full_one(action, terms, dense, rank):
    action, rows = jnp.asarray(action), jnp.arange(len(action))
    goal, hidden = jnp.asarray(RANDOM.integers(7, size=len(rows))), jax.random.normal(KEY, (len(rows), 12))
    inputs = (
        perturb_params(nets.AllGoalsHead(12, 7, 9, dueling=terms, action_term=terms, rank=rank, dense=dense, key=KEY)),
        hidden,
    )
    assert_close(
        compute_value_and_gradient(inputs, lambda x: x[0].for_action(x[1], action)),
        compute_value_and_gradient(inputs, lambda x: x[0](x[1])[rows, :, action]),
    )
    assert_close(
        compute_value_and_gradient(inputs, lambda x: x[0].for_goal(x[1], goal)),
        compute_value_and_gradient(inputs, lambda x: x[0](x[1])[rows, goal]),
    )


@pytest.mark.parametrize(
    "action",
    [RANDOM.integers(9, size=300), np.full(300, 8), np.arange(300) // 39, np.arange(320) // 41, np.array([3])],
    ids=["uniform", "all the same", "two overflow tiles each", "one sample past a tile", "one sample"],
)
def test_gpu_grouped_matmul_equals_indexing_and_has_no_loop(action, gpu_kernels):
    inputs = jnp.asarray(RANDOM.random((len(action), 4), "f")), jnp.asarray(RANDOM.random((9, 5, 4), "f"))
    assert_close(
        compute_value_and_gradient(inputs, lambda x: nets.chosen_action_values(*x, action)),
        compute_value_and_gradient(inputs, lambda x: jnp.einsum("bh,bgh->bg", x[0], x[1][action])),
    )
    gradient = jax.jit(jax.grad(lambda x: nets.chosen_action_values(*x, action).sum()))
    assert "while" not in str(gradient.trace(inputs).jaxpr)
    assert "dot_general" in gradient.trace(inputs).lower(lowering_platforms=("cuda",)).as_text()


def test_grouped_matmul_equals_numpy_also_under_vmap(strict):
    hidden, weight, action = (
        RANDOM.random((2, 90, 4), "f"),
        RANDOM.random((3, 5, 4), "f"),
        RANDOM.integers(3, size=(2, 90)),
    )
    values = jax.vmap(nets.chosen_action_values, (0, None, 0))(hidden, weight, action)
    np.testing.assert_allclose(values, np.einsum("sbh,sbgh->sbg", hidden, weight[action]), rtol=1e-5)


@pytest.mark.parametrize("rank", [0, 2])
def test_the_heads_terms_add_up_as_in_numpy(rank):
    head = perturb_params(nets.AllGoalsHead(4, 5, 3, dueling=True, action_term=True, rank=rank, key=KEY))
    hidden = RANDOM.random((6, 4), "f")
    narrow = hidden @ head.narrow.weight + head.narrow.bias[None] if rank else hidden
    per_goal, per_action = (hidden @ x.weight + x.bias[None] for x in (head.shared, head.action_term))
    expected = np.einsum("bh,agh->bga", narrow, head.weight) + head.bias.T + per_goal[..., None] + per_action[:, None]
    np.testing.assert_allclose(head(jnp.asarray(hidden)), expected, atol=1e-5)
    np.testing.assert_allclose(head.best(jnp.asarray(hidden)), expected.max(axis=2), atol=1e-5)
    np.testing.assert_allclose(head.by_action(jnp.asarray(hidden)), expected.swapaxes(1, 2), atol=1e-5)


def test_gpu_head_paths_equal_the_cpu_ones():
    head = perturb_params(nets.AllGoalsHead(12, 7, 9, dueling=True, action_term=True, rank=5, key=KEY))
    hidden, index = jax.random.normal(KEY, (30, 12)), jnp.asarray(RANDOM.integers(7, size=30))

    def compute_outputs(target):
        with backend.kernel_target(target):
            return jax.jit(lambda: (head.best(hidden), head.for_goal(hidden, index), head.for_action(hidden, index)))()

    assert_close(compute_outputs("gpu"), compute_outputs("cpu"))


@pytest.mark.parametrize("dense", [False, True])
def test_a_goals_value_is_its_best_actions_and_keeps_a_nan(dense):
    obs = jax.random.normal(KEY, (5, 3))
    network = nets.AllGoalsQ(nets.MLPTrunk(obs[0], 16, 1, key=KEY), 6, 43, bounded=False, dense=dense, key=KEY)
    network = eqx.tree_at(lambda n: n.head.bias, network, (network.head.bias - 9).at[20, 1].set(np.nan))
    np.testing.assert_allclose(network.values(obs), np.max(np.asarray(network(obs)), axis=-1), rtol=1e-5)


def test_a_transposed_head_is_named():
    head = nets.AllGoalsHead(4, 7, 3, key=KEY)
    with pytest.raises(UsageError, match="transposed"):
        eqx.tree_at(lambda h: h.weight, head, head.weight.swapaxes(0, 1))(jnp.ones((2, 4)))


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("trunk, sizes", [(nets.MLPTrunk, (16, 2)), (nets.ConvTrunk, (16, 2, 4))])
def test_sparse_trunks_equal_dense_ones(trunk, sizes, normalise):
    obs, results = sample_observations(11), []
    for dense in (False, True):
        untracked = trunk(jax.tree.map(lambda x: x[0], obs), *sizes, normalise_inputs=normalise, dense=dense, key=KEY)
        results.append(
            compute_value_and_gradient(eqx.filter_jit(trunk.track)(perturb_params(untracked), obs), lambda t: t(obs))
        )
    assert_close(*results, tolerance=2e-4)


def test_the_convolution_equals_lax_on_standardised_inputs():
    obs = sample_observations(6)
    trunk = nets.ConvTrunk(jax.tree.map(lambda x: x[0], obs), 8, 1, 4, normalise_inputs=True, dense=False, key=KEY)
    layer = perturb_params(trunk).track(obs).convolution
    x = np.concatenate([obs["blocks"].dense(), obs["heat"], obs["items"].dense(), obs["mobs"].dense()], axis=-1)
    x = (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-3) * layer.norm.scale + layer.norm.shift
    kernel = layer.weight.reshape(3, 3, -1, 4)
    expected = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    np.testing.assert_allclose(layer(leo.fields.get_fields(obs)), expected, atol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_trunk_tracks_the_moments_of_the_dense_fields(target):
    obs = sample_observations(9)
    with backend.kernel_target(target):
        trunk = nets.MLPTrunk(jax.tree.map(lambda x: x[0], obs), 8, 1, normalise_inputs=True, key=KEY).track(obs)
    arrays = [np.reshape(leo.fields.to_dense(field), (9, -1)) for field in leo.fields.get_fields(obs)]
    assert len(trunk.readers) == 2
    for layer in trunk.readers:
        x = np.concatenate([arrays[i] for i in layer.positions], axis=1)
        assert_close((layer.norm.moments.mean, layer.norm.moments.variance), (x.mean(0), x.var(0)))


def test_input_statistics_are_those_of_all_the_data_and_are_not_trained(strict):
    data, norm = RANDOM.normal(3, 2, (5, 20, 2)).astype("f"), nets.InputNorm(2)
    for batch in data:
        norm = norm.track(jnp.asarray(batch.mean(0)), jnp.asarray(batch.var(0)))
    assert_close((norm.moments.mean, norm.moments.variance), (data.mean((0, 1)), data.var((0, 1))))
    assert len(jax.tree.leaves(eqx.filter(norm, nets.trainable(norm)))) == 2


def test_values_start_at_initial_value():
    obs = jax.random.normal(KEY, (5, 3))
    network = nets.AllGoalsQ(nets.MLPTrunk(obs[0], 16, 1, key=KEY), 6, 4, initial_value=0.02, key=KEY)
    np.testing.assert_allclose(network(obs), 0.02, atol=1e-3)
    assert_close(network.values(obs), network(obs).max(axis=-1))


@pytest.mark.parametrize("features", [None, np.eye(4, dtype="f")])
def test_a_uvfa_tells_goals_apart_by_embedding_or_features(features):
    goals = nets.GoalFeatures(4, features)
    network = nets.GoalQ(nets.MLPTrunk(goals.join(jnp.ones(3)), 16, 1, key=KEY), goals, 2, key=KEY)
    assert len(np.unique(network(jnp.ones((4, 3)), jnp.arange(4)), axis=0)) == 4
    assert not jax.tree.leaves(eqx.filter(network, nets.trainable(network)).goals)


def test_an_all_goals_critic_values_each_goal_at_its_own_action():
    obs, action = jax.random.normal(KEY, (5, 3)), jax.random.uniform(KEY, (5, 4, 2), minval=-1)
    control = perturb_params(nets.AllGoalsControl([nets.MLPTrunk(obs[0], 8, 1, key=KEY)] * 3, 4, 2, key=KEY))
    one_by_one = [control.critics(obs, None, action[:, g : g + 1])[0][:, g] for g in range(4)]
    assert_close(control.critics(obs, None, action)[0], jnp.stack(one_by_one, axis=1))
    assert_close(control.act(obs, jnp.full(5, 2)), jnp.tanh(control.actor(obs))[:, 2])


@pytest.mark.parametrize("shape", [(2, 1), (128, 64), (900, 20)])
def test_the_fast_orthogonal_init_equals_jaxs(shape):
    assert_close(nets.layers.orthogonal(KEY, shape, 2.0), jax.nn.initializers.orthogonal(2.0)(KEY, shape))


@pytest.mark.parametrize("kind", ["flat", "map", "map among sparse fields"])
def test_a_small_deviation_beside_a_large_mean_survives_rounded_products(kind, monkeypatch):
    def rounded(multiply):
        return lambda *operands: multiply(*(x.astype(jnp.bfloat16).astype(float) for x in operands))

    monkeypatch.setattr(nets.input_layers, "product", rounded(jnp.matmul))
    monkeypatch.setattr(nets.convolution, "convolve_dense", rounded(nets.convolution.convolve_dense))
    x = RANDOM.normal(10, 0.05, (64, 3, 3, 2)).astype("f")
    example, standard = x[0], (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-3)
    if kind == "flat":
        x, standard = x.reshape(-1, 2), standard.reshape(-1, 2)
        (layer,) = nets.MLPTrunk(x[0], 8, 1, normalise_inputs=True, key=KEY).track(jnp.asarray(x)).readers
        exact = standard @ np.asarray(layer.weight)
    else:
        trunk = nets.ConvTrunk(example, 8, 1, 4, normalise_inputs=True, dense=kind == "map", key=KEY)
        layer = trunk.track(jnp.asarray(x)).convolution
        exact = nets.convolution.convolve_native(standard, layer.weight)
    assert np.linalg.norm(layer([jnp.asarray(x)]) - exact) < 0.01 * np.linalg.norm(exact)


def test_the_accelerators_convolution_equals_the_cpus():
    inputs = jnp.asarray(RANDOM.normal(size=(3, 4, 5, 2)), float), jnp.asarray(RANDOM.normal(size=(9, 2, 6)), float)
    assert_close(
        compute_value_and_gradient(inputs, lambda x: nets.convolution.convolve_native(*x)),
        compute_value_and_gradient(inputs, lambda x: nets.convolution.convolve_patches(*x)),
    )


def test_products_in_bfloat16_round_their_operands_only_also_in_the_gradient():
    a, b, error = (RANDOM.normal(size=shape).astype("f") for shape in [(5, 300), (300, 4), (5, 4)])
    with nets.product_dtype("bfloat16"):
        out, backward = jax.vjp(nets.product, jnp.asarray(a), jnp.asarray(b))
    grads = backward(jnp.asarray(error))
    assert np.abs(out - a @ b).max() > 1e-3
    a, b, error = (x.astype(jnp.bfloat16).astype("f") for x in (a, b, error))
    assert_close((out, *grads), (a @ b, error @ b.T, a.T @ error))


def test_the_plain_reads_of_an_own_network_equal_the_heads():
    class Own(nets.AllGoalsNetwork):
        inner: nets.AllGoalsQ

        def logits(self, obs):
            return self.inner.logits(obs)

    obs, index = jax.random.normal(KEY, (6, 3)), jnp.arange(6) % 4
    trunk = nets.MLPTrunk(obs[0], 8, 1, normalise_inputs=True, key=KEY)
    ours = perturb_params(nets.AllGoalsQ(trunk, 5, 4, dueling=True, key=KEY))

    def matmul_mode(network):
        network = network.track(obs + 1, index)
        some = network.for_goal(obs, index), network.logits_for_action(obs, index), network.values(obs)
        return *some, network.for_goal_and_values(obs, index)

    assert_close(matmul_mode(Own(ours)), matmul_mode(ours))
    assert np.abs(matmul_mode(ours)[2] - ours.values(obs)).max() > 1e-4  # tracking reached the trunk


def test_ordered_categories_are_read_as_a_thermometer():
    obs = {"count": OneHot(jnp.array([2, -1]), 4, ordered=True), "kind": OneHot(jnp.array([1, 1]), 2)}
    trunk = nets.OrderedTrunk(nets.VectorTrunk(lambda x: x, jax.tree.map(lambda x: x[0], obs)))
    assert trunk(obs).tolist() == [[1, 1, 1, 0, 0, 1], [0, 0, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    "layer, name", [(eqx.nn.Dropout(), "Dropout"), (eqx.nn.BatchNorm(3, "b", mode="batch"), "BatchNorm")]
)
def test_layers_that_need_a_key_or_a_state_are_named(layer, name):
    import flax.linen as nn

    with pytest.raises(UsageError, match=name):
        nets.VectorTrunk(eqx.nn.Sequential([eqx.nn.Linear(3, 3, key=KEY), layer]), jnp.ones(3))
    linen = nn.Dropout(0.5, deterministic=False) if name == "Dropout" else nn.BatchNorm(False)
    with pytest.raises(UsageError, match=name):
        nets.linen_trunk(nn.Sequential([nn.Dense(3), linen]), jnp.ones(3), key=KEY)


@pytest.mark.parametrize("inputs", [2, 300])
def test_waves_are_sines_whose_angles_spread_by_the_frequency(inputs):
    x, trunk = (
        RANDOM.normal(size=(2000, inputs)).astype("f"),
        nets.MLPTrunk(jnp.zeros(inputs), 64, 1, siren_frequency=3.0, key=KEY),
    )
    (layer,), waves = trunk.readers, trunk.activation
    angle, phase = waves.gain * x @ np.asarray(layer.weight), waves.gain * np.asarray(waves.bias)
    assert angle.std() == pytest.approx(3, rel=0.05) and 5 < np.ptp(phase) < 2 * np.pi
    np.testing.assert_allclose(trunk(jnp.asarray(x)), np.sin(angle + phase), atol=1e-4)
