import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY

from leo import UsageError
from leo.fields import to_vector
from leo.goals import GoalRecord, GoalSet, Predicate, RareGoals, SeenGoals, each_value, grid, ranges

COUNTS = each_value("count", lambda x: x, range(4))


def get_achieved_names(goals, state):
    return [name for name, flag in zip(goals.names, goals.achieved(state), strict=True) if flag]


def test_goal_families_achieve_the_expected_goals():
    assert get_achieved_names(COUNTS, 2) == ["count/2"]
    assert get_achieved_names(each_value("tool", lambda x: x, {"axe": 5, "saw": 7}), 7) == ["tool/saw"]
    heat = ranges("heat", lambda x: x, [0, 0.5, 2])
    assert [get_achieved_names(heat, x) for x in (0, 0.5, 2)] == [["heat/0..0.5"], ["heat/0.5..2"], []]
    positions = grid("at", lambda x: x, (0, 0), (1, 2), (2, 4))
    points = [(0.1, 1.1), (1, 2), (-0.1, 1), (0.5, 2.1)]
    assert [get_achieved_names(positions, np.array(x)) for x in points] == [["at/0_2"], ["at/1_3"], [], []]


def test_a_point_maps_to_its_nearest_goal_and_success_is_evaluated_at_the_point():
    goals = grid("at", lambda x: x, (0, 0), (1, 1), 2, tolerance=0.1).select("at/1_*")
    assert goals.names[goals.space.nearest(np.array([0.2, 0.9]))] == "at/1_1"
    assert goals.space.reached(np.array([0.6, 0.6]), np.array([0.6, 0.65]))
    assert not goals.space.reached(np.array([0.6, 0.6]), np.array([0.9, 0.9]))
    assert get_achieved_names(goals, goals.space.sample(0, KEY)) == ["at/1_0"]


def test_predicates_combine_and_sets_join_and_select():
    odd, big = Predicate(lambda x: x % 2 == 1), COUNTS.predicate("count/[23]")
    goals = COUNTS + GoalSet.from_predicates({"and": odd & big, "or": odd | big, "not": ~odd})
    assert [get_achieved_names(goals, x) for x in (0, 3)] == [["count/0", "not"], ["count/3", "and", "or"]]
    assert get_achieved_names(goals.select("NOT", "Count/*"), 2) == ["count/2", "not"]
    assert goals.index("COUNT/1") == 1


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: COUNTS + COUNTS, "repeat: count/0"),
        (lambda: COUNTS.select("inventory/*"), "No goal matches"),
        (lambda: COUNTS.index("cuont/1"), "Nearest: count/1"),
        (lambda: GoalSet.of(["a", "b"], lambda x: jnp.ones(3)).achieved(0), r"2 goal names.*\(3,\)"),
        (lambda: GoalSet.from_predicates({"a": lambda x: jnp.ones(3)}).achieved(0), "'a' must return one"),
        (lambda: Predicate(bool) and Predicate(bool), "&"),
        (lambda: ranges("x", abs, [2, 1]), "increasing"),
    ],
)
def test_invalid_goal_sets_raise_usage_errors(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_samplers_sample_among_seen_goals():
    def compute_frequencies(sampler, record):
        return np.bincount(sampler(record, (20_000,), KEY), minlength=4) / 20_000

    empty = GoalRecord.empty(COUNTS)
    record = empty.add_achieved(jax.nn.one_hot(jnp.array([1] * 3 + [3] * 15), 4, dtype=bool))
    np.testing.assert_allclose(compute_frequencies(SeenGoals(), empty), 0.25, atol=0.015)
    np.testing.assert_allclose(compute_frequencies(SeenGoals(), record), [0, 0.5, 0, 0.5], rtol=0.03)
    np.testing.assert_allclose(compute_frequencies(RareGoals(0.5), record), [0, 2 / 3, 0, 1 / 3], rtol=0.03)


def test_join_and_select_keep_each_goals_kind():
    scored = GoalSet.from_rewards(["scored"], jnp.atleast_1d, achieved=jnp.atleast_1d)
    goals = GoalSet.from_rewards(["reward"], jnp.atleast_1d) + COUNTS.select("count/[01]") + scored
    assert (goals.bounded, goals.bounded_mask, goals.auxiliary) == (False, (False, True, True, False), {"reward"})
    assert goals.select("count/1", "reward").bounded_mask == (False, True)
    assert goals.select("reward").auxiliary == {"reward"} and not goals.select("scored").auxiliary
    assert goals.select("count/*").bounded is True


def test_joined_sets_keep_their_features_and_their_space():
    positions = grid("at", lambda x: x, (0,), (4,), 2, tolerance=0.1)
    goals = COUNTS.select("count/[01]") + positions
    features = [to_vector(jax.tree.map(lambda x, i=i: x[i], goals.features)).tolist() for i in range(4)]
    assert features == [[1, 0, 0], [0, 1, 0], [0, 0, -0.5], [0, 0, 0.5]]
    assert (COUNTS + ranges("r", abs, [0, 1])).features is None
    assert goals.names[goals.space.nearest(np.array([0.2]))] == "at/0" and goals.select("count/*").space is None
    assert (positions.select("at/1") + positions.select("at/0")).space.nearest(np.array([0.2])) == 1
    with pytest.raises(UsageError, match="Both sets"):
        positions + grid("other", abs, (0,), (1,), 2, tolerance=0.1)
