"""Settings, presets, flags and config files."""

import inspect
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import leo
from leo import agents, nets
from leo.cli.flags import parse_settings
from leo.goals import GoalSet
from leo.run import RECIPES, find_recipe
from leo.settings import LeoOptions, Section, load_user_task, make_task
from leo.settings.names import RENAMED_SETTINGS
from leo.settings.options import flatten_dict

ROOT = Path(__file__).parent.parent
OWN_ENV = """
import leo

def make_task(size=3, walls=(0.0,), label=None):
    return leo.envs.Gridworld(size, sum(walls)).task()
"""


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_flags(command):
    name, *args = command.split()
    return parse_settings(find_recipe(name), "", args)


def parse_config(text, command="dual_leo_pqn"):
    Path("config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_flags(f"{command} --config config.toml")


def make_mixed_task():
    maze = leo.envs.Gridworld(2, 0).task()
    maze.env.kind = "custom"
    return leo.envs.Task(maze.env, maze.goals + GoalSet.from_rewards(["reward"], lambda state: state.cell[None]))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_short_and_every_preset_table_resolves(name):
    recipe = find_recipe(name)
    assert len((ROOT / f"recipes/{name}.py").read_text().splitlines()) < 80
    for table_name, table in recipe.presets.items():
        preset, _, suffix = table_name.partition("/")
        assert suffix in ("", "data", "only-rewards", "custom", *leo.envs.NAMES)
        recipe.settings.check_names(key for key in flatten_dict(table) if not key.endswith("based_on"))
        if suffix in leo.envs.NAMES:
            assert recipe.configure(preset=preset, env=suffix).env == suffix


@pytest.mark.parametrize("name", ["dual_leo_pqn", "dual_leo_ppo"])
@pytest.mark.parametrize("preset", ["quick", "long"])
def test_a_teacher_has_the_settings_of_leo(name, preset):
    for env in ("gridworld", "craftax", "craftax-classic-pixels", "own:task"):
        expected = find_recipe("leo_pqn").configure(preset=preset, env=env)
        teacher = find_recipe(name).configure(preset=preset, env=env).teacher
        assert teacher.model_dump() == expected.model_dump(include=set(LeoOptions.model_fields))


@pytest.mark.parametrize("name", ["leo_pqn", "dual_leo_pqn", "dual_leo_ppo"])
def test_the_replay_of_pixels_fits_in_2_gb_with_long(name):
    config = find_recipe(name).configure(preset="long", env="craftax-classic-pixels")
    assert config.steps == 4e7 and (config.replay_size + config.rare_replay_size) * 2 * 63 * 63 * 3 < 2e9


@pytest.mark.parametrize(
    "name, published",
    [
        ("leo_pqn", (32, 2, 512, "radam", 2e-4, 1e-8, 0.99, 32)),
        ("dual_leo_pqn", (32, 2, 512, "radam", 2e-4, 1e-8, 0.99, 32)),
        ("pqn", (2, 1, 256, "radam", 2e-4, 1e-8, 0.995, 16)),
        ("pqn_her", (2, 1, 2048, "radam", 1e-4, 1e-8, 0.995, 16)),
        ("ppo", (64, 1, 2048, "adam", 2e-4, 1e-5, 0.995, 32)),
        ("dual_leo_ppo", (64, 1, 2048, "adam", 2e-4, 1e-5, 0.995, 32)),
    ],
)
def test_paper_is_the_published_method(name, published):
    values = flatten_dict(find_recipe(name).configure(preset="paper", env="craftax").identity())
    names = "rollout_length epochs minibatch_size optimizer learning_rate adam_eps gamma conv_features".split()
    assert tuple(values[name] for name in names) == published and values["max_grad_norm"] == 1
    additions = "thermometer strided initial_value weight_decay cross_entropy dueling action_gap action_term td_lambda"
    additions += " inverse_value_exponent replay_sequences rare_replay_sequences rare_goals loop_escape_steps distil"
    assert not [name for name, value in values.items() if value and name.rpartition(".")[2] in additions.split()]


def test_the_reward_tables_depend_on_the_kinds_of_the_selected_goals():
    task, recipe = make_mixed_task(), find_recipe("leo_pqn")
    mixed, real = recipe.configure(task), recipe.configure(task, goals="reward")
    assert mixed.cross_entropy and mixed.td_lambda > 0 and mixed.replay_sequences > 0
    assert (real.cross_entropy, real.td_lambda, real.replay_sequences) == (False, 0, 0)
    own = replace(recipe, presets={"quick": {"gamma": 0.5}, "quick/rewards": {"gamma": 0.25}})
    assert (own.configure(task).gamma, own.configure(task, goals="cell/*").gamma) == (0.25, 0.5)


def test_own_presets_refer_to_built_in_ones_and_report_bad_references():
    Path("own.toml").write_text('[own]\nbased_on = "leo_pqn:long"\nlayers = 5\n["own/craftax"]\nwidth = 7\n')
    recipe = replace(find_recipe("pqn"), presets=leo.load_presets("own.toml"))
    config = recipe.configure(env="craftax")
    assert (config.preset, config.layers, config.width, config.steps) == ("own", 5, 7, 1.5e7)
    for reference, message in {"own": "cycle", "leo_pqn:lnog": "Nearest: long", "mine:quick": "built-in"}.items():
        with pytest.raises(leo.UsageError, match=message):
            replace(recipe, presets={"own": {"based_on": reference}}).configure()


def test_replay_grows_to_one_rollout_unless_its_size_is_given():
    recipe = find_recipe("leo_pqn")
    config = recipe.configure(env="random-maze", num_envs=4096, rare_replay_size=100)
    assert (config.replay_size, config.rare_replay_size) == (4096 * 16, 100)


# Parts that a setting switches off with 0 (replay, rare goals, loop escape) have no default in common with it.
@pytest.mark.parametrize(
    "recipe, part, renamed",
    [
        ("leo_pqn", nets.make_trunk, {}),
        ("leo_pqn", agents.Replayed, {"replay_sequences": None, "rare_replay_sequences": None}),
        ("leo_pqn", nets.AllGoalsQ, {"rank": "head_rank"}),
        ("leo_pqn", agents.make_optimizer, {"name": "optimizer", "eps": "adam_eps", "refresh": "soap_refresh"}),
        ("leo_pqn", agents.Learner, {"updates": None}),
        ("leo_pqn", agents.AllGoalsTD, {"lambda_": "td_lambda"}),
        ("leo_pqn", agents.Rollout, {"memory": None, "goal_timeout": None}),
        ("pqn", nets.GoalQ, {}),
        ("pqn", agents.GoalTD, {"lambda_": "td_lambda"}),
        ("pqn_her", agents.hindsight, {"random_share": "her_random_share", "per_trajectory": "her_per_trajectory"}),
        ("ppo", nets.ActorCritic, {"layer_norm": None}),  # the setting has the trunk's default
        ("ppo", agents.PPO, {"lambda_": "gae_lambda", "entropy": "entropy_weight", "value": "value_weight"}),
        ("dual_leo_ppo", agents.Cloning, {name: f"clone_{name}" for name in ("policy", "value", "temperature")}),
        ("q_map", nets.QMap, {}),
        ("leo_td3", nets.AllGoalsControl, {}),
        ("leo_td3", agents.TD3, {}),
        ("leo_metric", agents.AllGoalsMetric, {"lambda_": "td_lambda"}),
        ("crl", agents.Contrastive, {}),
        ("leo_pqn", leo.envs.Gridworld, {"size": "maze_size", "density": "maze_density", "layout_seed": "maze_seed"}),
    ],
)
def test_a_part_and_its_setting_have_one_default(recipe, part, renamed):
    config, parameters = (
        find_recipe(recipe).settings(),
        inspect.signature(part.__init__ if isinstance(part, type) else part).parameters,
    )
    assert renamed.keys() <= parameters.keys()
    defaults = {
        renamed.get(name, name): item.default for name, item in parameters.items() if item.default is not item.empty
    }
    expected = {name: default for name, default in defaults.items() if name and hasattr(config, name)}
    assert expected and {name: getattr(config, name) for name in expected} == expected


def test_flags_override_the_preset_and_its_environment_table():
    flags = "--teacher.width 32 --preset=Paper --env Craftax_Classic --num_envs 1_024 --teacher.no-anneal"
    overrides = parse_flags(f"dual_leo_ppo {flags}")
    assert overrides.keys() == {"teacher", "preset", "env", "num_envs"}
    assert overrides["teacher"] == {"width": 32, "anneal": False}
    config = find_recipe("dual_leo_ppo").configure(**overrides)
    assert (config.env, config.steps, config.num_envs, config.width) == ("craftax-classic", 10**9, 1024, 1024)
    assert (config.teacher.width, config.teacher.conv_features, config.teacher.optimizer) == (32, 16, "radam")


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--minibatch-size none", {"minibatch_size": None}),
        ("--minibatch-size None 1e2", {"minibatch_size": [None, 100]}),
        ("--initial-value -1e-2 --wandb 123", {"initial_value": -0.01, "wandb": "123"}),
        ("--anneal False --dueling --no-layer-norm", {"anneal": False, "dueling": True, "layer_norm": False}),
        ("--goals a b --out runs/a", {"goals": ("a", "b"), "out": Path("runs/a")}),
        ("--env-args size=9 rate=.5 mode=none", {"env_args": {"size": 9, "rate": 0.5, "mode": "none"}}),
        ("--env-args=a=true --env-args b=None c=[1,2]", {"env_args": {"a": True, "b": None, "c": (1, 2)}}),
        ("--env-args a=5 9 b=x b=y --env-args.c 1", {"env_args": {"a": [5, 9], "b": ["x", "y"], "c": 1}}),
    ],
)
def test_flag_values_are_parsed(flags, expected):
    assert parse_flags(f"leo_pqn {flags}") == expected


@pytest.mark.parametrize(
    "command, message",
    [
        ("leo_pqn --lr 1e-3", "Unknown setting --lr. Use --learning-rate."),
        ("leo_pqn -lr 1e-3", "Use --learning-rate."),
        ("leo_pqn --gama 0.9", "Nearest: --gamma"),
        ("leo_pqn --confg a.toml", "Nearest: --config"),
        ("leo_pqn --total-timesteps 1e5", "Use --steps."),
        ("leo_pqn --exploration_final_eps 0.1", "Use --epsilon-end."),
        ("leo_pqn --ent-coef 0.1", "corresponds to --entropy-weight, which this recipe does not have"),
        ("leo_pqn --teacher.width 8", "Use --width: this recipe has no group teacher"),
        ("dual_leo_ppo --leo_lr 1e-3", "Use --teacher.learning-rate."),
        ("dual_leo_ppo --teacher.lr 1e-3", "Use --teacher.learning-rate."),
        ("dual_leo_ppo --teacher.emphasis 1", "renamed to --teacher.inverse-value-exponent"),
        ("dual_leo_ppo --teacher.gamma 2", "In teacher: gamma should be less than or equal to 1"),
        ("leo_td3 --caution 1", "renamed to --bc-weight"),
        ("leo_pqn --train-straight", "--loop-escape-in-training, with the opposite meaning"),
        ("leo_pqn gamma=0.9", "Expected a flag"),
        ("leo_pqn --gamma", "--gamma needs a value"),
        ("leo_pqn --gamma 0,9", "gamma should be a valid number"),
        ("leo_pqn --no-anneal true", "takes no value"),
        ("leo_pqn --env-args 9", "takes NAME=VALUE"),
        ("leo_pqn --env-args a={1}", "env_args.a must be"),
        ("leo_pqn --config missing.toml", "Cannot read missing.toml"),
        ("leo_pqn --steps 1e15", "steps must be at most"),
        ("leo_pqn --seeds 1e9", "seeds should be less than or equal to 1024"),
        ("leo_pqn --replay-size 1e12", "replay_size should be less than"),
        ("leo_pqn --num-envs 1e9", "num_envs * rollout_length must be below"),
    ],
)
def test_a_bad_flag_is_named(command, message):
    with pytest.raises(leo.UsageError, match=re.escape(message)):
        parse_flags(f"{command} --print-config")


def test_each_documented_flag_of_purejaxgcrl_gets_the_documented_suggestion():
    rows = re.findall(r"^\| (`--.*?) \| (.*) \|$", (ROOT / "docs/purejaxgcrl.md").read_text(), re.M)
    assert len(rows) > 15
    for theirs, ours in rows:
        for flag in set(re.findall(r"--\w+", theirs)) - set(
            re.findall(r"--\w+", ours.replace("-", "_").replace("`__", "--"))
        ):
            with pytest.raises(leo.UsageError) as error:
                parse_flags(f"dual_leo_ppo {flag} 1")
            suggestion = re.search(r"(?:Use|corresponds to) --([\w.-]*\w)", str(error.value))
            assert (
                suggestion[1] in ours if suggestion else ours.startswith("none") and "Nearest" not in str(error.value)
            )


@pytest.mark.parametrize("former", RENAMED_SETTINGS)
def test_a_former_name_is_refused_as_flag_keyword_config_key_and_attribute(former):
    recipe, current = find_recipe("leo_pqn"), RENAMED_SETTINGS[former][0]
    with pytest.raises(leo.UsageError, match=f"renamed to --{current.replace('_', '-')}"):
        parse_flags(f"leo_pqn --{former.replace('_', '-')} 1")
    with pytest.raises(leo.UsageError, match=f"{former} was renamed to {current}"):
        leo.train(recipe, **{former: 1})
    with pytest.raises(leo.UsageError, match=f"config.toml: {former} was renamed to {current}"):
        parse_config(f"{former} = 1", "leo_pqn")
    with pytest.raises(AttributeError, match=current):
        getattr(recipe.configure(), former)


def test_a_former_flag_of_another_command_is_refused(cli):
    assert "--detour was renamed to --loop-escape-steps" in cli("eval", "run", "--detour=5")[2]


@pytest.mark.parametrize("name", RECIPES)
def test_help_has_every_setting_in_a_section(name, cli):
    settings, (code, output, _) = find_recipe(name).settings, cli("train", name, "--help")
    assert code == 0 and {"run", "environment", "network", "optimizer", "objective"} <= set(
        re.findall(r"^(\w+):$", output, re.M)
    )
    for field_name, field in settings.get_fields().items():
        assert field.description and settings.get_section(field_name) is not Section.OTHER
        assert re.search(rf"^  --{field_name.replace('_', '-')}[ ,]", output, re.M)


@pytest.mark.parametrize(
    "command",
    [
        *RECIPES,
        'dual_leo_pqn --preset long --env craftax --teacher.initial-value none --goals tools/* é\\" --out a/b',
        "leo_pqn --env own.py --env-args size=4 walls=(0.1,0.1) label=None --num-envs 4096",
        "leo_pqn --data data.npz --loop-escape-steps 3",
    ],
)
def test_a_printed_config_round_trips(command, cli):
    Path("own.py").write_text(OWN_ENV)
    name, recipe = command.split()[0], find_recipe(command.split()[0])
    code, printed, _ = cli("train", *command.split(), "--print-config")
    original, reread = (
        recipe.configure(load_user_task(values), **values)
        for values in (parse_flags(command), parse_config(printed, name))
    )
    assert code == 0 and original.model_dump() == reread.model_dump()
    assert cli("train", name, "--config", "config.toml", "--print-config")[1] == printed
    assert not Path("runs").exists()


def test_a_printed_sweep_keeps_its_lists_and_omits_what_differs_by_preset(cli):
    flags = "--preset quick long --gamma 0.5 0.9 --env-args size=4 5 --print-config"
    values = tomllib.loads(cli("train", "leo_pqn", *flags.split())[1])
    assert (values["preset"], values["gamma"], values["env_args"]) == (["quick", "long"], [0.5, 0.9], {"size": [4, 5]})
    assert "width" not in values and values["num_envs"] == 64 and values["out"] == "none"


def test_a_config_is_read_as_people_type_it_and_flags_take_precedence():
    text = (
        '\ufeff# Mine\r\nLearning-Rate = "3e-4"\r\nsteps = 2e5\r\nwidth = 8\r\ngoals = "cell/*"\r\ngamma = [0.5, 1]\r\n'
    )
    text += "[teacher]\r\nminibatch-size = 'None'\r\nanneal = 'false'\r\n[env_args]\r\nsize = 5\r\n"
    overrides = parse_config(text, "dual_leo_pqn --width 16")
    assert overrides == {
        "learning_rate": 3e-4,
        "steps": 200_000,
        "width": 16,
        "goals": "cell/*",
        "gamma": [0.5, 1.0],
        "teacher": {"minibatch_size": None, "anneal": False},
        "env_args": {"size": 5},
    }


def test_a_copy_of_a_presets_file_is_a_config():
    recipe, text = find_recipe("dual_leo_pqn"), (ROOT / "recipes/presets/dual_leo_pqn.toml").read_text()
    overrides = parse_config(text.replace("distil = 4", "distil = 3"), "dual_leo_pqn --env craftax --preset long")
    assert (
        recipe.configure(**overrides).model_dump()
        == recipe.configure(env="craftax", preset="long", distil=3).model_dump()
    )
    partial = recipe.configure(**parse_config("[paper]\nnum_envs = 8\n['paper/craftax']\nwidth = 8"))
    assert (partial.preset, partial.num_envs, partial.width) == ("paper", 8, 1024)


@pytest.mark.parametrize(
    "text, message",
    [
        ("optimizer = adam", "line 1.*\n  optimizer = adam\n.*straight quotes"),
        ("steps = 1\nanneal = False", "line 2.*\n  anneal = False"),
        ("gamma: 0.9", "as name = value"),
        ("gamma = 0.9".encode("utf-16"), "not UTF-8"),
        ("lr = 1e-3", "Use learning_rate"),
        ("[optimizer]\nlearning_rate = 1e-3", r"\[optimizer\] is neither a preset nor a group"),
        ("[teacher]\nsteps = 5", "Unknown setting teacher.steps"),
        ("num-envs = 4\nnum_envs = 8", "num_envs is set twice"),
        ("gamma = true", "gamma should be a number"),
        ('steps = "1,000"', "steps should be a valid integer"),
        ('based_on = "long"', "Use preset"),
        ('preset = "long"\n[quick]\nwidth = 8', "tables only for quick"),
    ],
)
def test_a_bad_config_names_its_cause(text, message):
    with pytest.raises(leo.UsageError, match=message):
        parse_config(text, "dual_leo_pqn --print-config")


def test_env_args_reach_own_and_built_in_environments_as_they_are_stored():
    Path("own.py").write_text(OWN_ENV)
    recipe = find_recipe("leo_pqn")
    for env, arguments in {"own.py": {"walls": np.zeros(2)}, "gridworld": {"density": 0}}.items():
        config = recipe.configure(env=env, env_args=arguments | {"size": np.int64(5)})
        assert len(make_task(config).goals) == 25 and recipe.settings(**config.identity()).env_args == config.env_args
    config = recipe.configure(env_args={"size": 3})
    assert dict(config.idle(make_task(config), config))["maze_size"] == "env_args sets size"


def test_settings_are_hashable_static_arguments():
    recipe = find_recipe("dual_leo_pqn")
    assert len({recipe.configure(env_args={"start": start}) for start in ((1, 2), (1, 2), (2, 1))}) == 2


def test_loop_escape_applies_to_the_evaluation_of_an_offline_run():
    config = find_recipe("leo_pqn").configure(data="data.npz", loop_escape_steps=3, maze_size=3)
    idle = dict(config.idle(make_task(config), config))
    assert "loop_escape_steps" not in idle and {"loop_escape_in_training", "epsilon_end", "record"} <= idle.keys()


@pytest.mark.slow
def test_a_run_of_long_from_a_config_loads_with_its_env_args_and_initialises_another(cli):
    Path("own.py").write_text(OWN_ENV)
    settings = "width = 8\nnum_envs = 4\nsteps = 128\nminibatch_size = 16\neval_episodes = 0"
    Path("config.toml").write_text(f'preset = "long"\nenv = "own.py"\nenv_args.size = 2\n{settings}')
    code, _, error = cli("train", "leo_pqn", "--config", "config.toml", "--out", "run")
    assert code == 0, error
    agent = leo.load("run", task="own.py")
    assert (len(agent.task.goals), agent.step, agent.settings.layers) == (4, 128, 3)
    printed = tomllib.loads(cli("train", "leo_pqn", "--env", "own.py", "--init", "run", "--print-config")[1])
    assert (printed["preset"], printed["width"], printed["layers"]) == ("quick", 8, 3)
