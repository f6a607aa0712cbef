"""Former and foreign names of settings, and the error message for an unknown name."""

from collections.abc import Callable, Collection

from leo.checks import suggest

# A name before format version 3: the current names, of which a recipe has one. This table also migrates stored runs.
RENAMED_SETTINGS = {
    "patience": ("goal_timeout",),
    "caution": ("cql_weight", "bc_weight"),
    "emphasis": ("inverse_value_exponent",),
    "wander": ("post_goal_random_steps",),
    "detour": ("loop_escape_steps",),
    "train_straight": ("loop_escape_in_training",),
    "replay_pieces": ("replay_sequences",),
    "rare_pieces": ("rare_replay_sequences",),
    "rare_size": ("rare_replay_size",),
    "reads": ("matmul_mode",),
    "frequency": ("siren_frequency",),
    "epsilon_share": ("exploration_fraction",),
}
# A setting: its names in purejaxgcrl, CleanRL and Stable-Baselines3, and common abbreviations.
_FOREIGN_NAMES = {
    "env": "env_name env_id environment task",
    "env_args": "env_kwargs",
    "preset": "based_on",
    "steps": "total_timesteps total_steps timesteps n_timesteps",
    "num_envs": "n_envs",
    "rollout_length": "num_steps n_steps train_freq train_frequency",
    "seeds": "num_seeds n_seeds",
    "out": "output output_dir out_dir log_dir logdir log_folder exp_name",
    "evals": "test_during_training eval_freq",
    "eval_episodes": "test_num_repeats n_eval_episodes",
    "wandb": "wandb_project wandb_project_name wandb_entity track",
    "tensorboard": "tensorboard_log",
    "maze_size": "gridworld_map_size",
    "maze_seed": "gridworld_map_rng_seed",
    "maze_density": "gridworld_wall_threshold",
    "width": "network_layer_width hidden_size hidden_dim net_arch",
    "layers": "network_dense_layers network_num_embedding_layers num_layers n_layers depth",
    "actor_layers": "network_num_actor_layers",
    "critic_layers": "network_num_critic_layers",
    "conv_features": "network_conv_features",
    "layer_norm": "norm_type",
    "normalise_inputs": "norm_input normalize norm_obs",
    "learning_rate": "lr",
    "anneal": "anneal_lr",
    "weight_decay": "wd",
    "epochs": "num_epochs n_epochs update_epochs",
    "minibatch_size": "batch_size num_minibatches",
    "gamma": "discount",
    "td_lambda": "lambda q_lambda",
    "clip": "clip_eps clip_coef clip_range",
    "entropy_weight": "ent_coef",
    "value_weight": "vf_coef",
    "target_rate": "tau",
    "smoothing": "policy_noise target_policy_noise",
    "noise_start": "exploration_noise action_noise",
    "epsilon_start": "eps_start start_e exploration_initial_eps",
    "epsilon_end": "eps_finish end_e exploration_final_eps",
    "exploration_fraction": "eps_decay",
    "replay_size": "buffer_size",
    "her": "her_mode goal_selection_strategy",
    "her_goals": "her_num_relabelled_goals n_sampled_goal",
    "her_random_share": "her_mixed_goal_random_proportion",
    "her_per_trajectory": "her_relabel_granularity",
    "mix": "dual_leo_acting_mode",
    "alpha": "lc_leo_weight",
    "alpha_end": "lc_leo_anneal_end",
    "clone_policy": "bc_coef_policy",
    "clone_value": "bc_coef_value",
    "clone_temperature": "bc_policy_temp",
    "clone_end": "anneal_bc",
}
_EQUIVALENTS = {foreign: name for name, names in _FOREIGN_NAMES.items() for foreign in names.split()}
_NOT_NEEDED = {
    "save_policy": "Agents are always saved.",
    "save_model": "Agents are always saved.",
    "optimistic_reset_ratio": "Initial states are generated as episodes end.",
    "cuda": "JAX uses an accelerator if it finds one.",
    "device": "JAX uses an accelerator if it finds one.",
}
_LEARNER_PREFIXES = {"leo_": "teacher.", "teacher_": "teacher.", "ppo_": ""}  # purejaxgcrl has --leo_lr and --ppo_lr


def get_current_name(name: str, known_names: Collection[str]) -> str:
    """The member of `known_names` to which the dotted `name` was renamed, or else `name`."""
    group, dot, leaf = name.rpartition(".")
    candidates = (name, *(group + dot + current for current in RENAMED_SETTINGS.get(leaf, ())))
    return next((candidate for candidate in candidates if candidate in known_names), name)


def describe_unknown_name(name: str, known_names: Collection[str], format_name: Callable[[str], str] = str) -> str:
    """The error message for a setting that does not exist, with the setting that was probably meant.

    Args:
        name: The unknown name, dotted if it is in a group such as `teacher`.
        known_names: The dotted names of the recipe's settings.
        format_name: Formats a name for the message, for example as a flag.
    """
    if (current := get_current_name(name, known_names)) != name:
        note = ", with the opposite meaning and off by default" if name == "train_straight" else ""
        return f"{format_name(name)} was renamed to {format_name(current)}{note}."
    group, dot, leaf = name.lower().rpartition(".")
    group, leaf = group + dot, leaf.removeprefix("no_")
    for prefix, learner in _LEARNER_PREFIXES.items():
        if leaf.startswith(prefix):
            group, leaf = learner, leaf.removeprefix(prefix)
    equivalent = _EQUIVALENTS.get(leaf, leaf)
    if group + equivalent in known_names:
        advice = f"Use {format_name(group + equivalent)}."
    elif equivalent in known_names and not any(known.startswith(group) for known in known_names):
        advice = f"Use {format_name(equivalent)}: this recipe has no group {group[:-1]}."
    elif leaf in _EQUIVALENTS:
        advice = f"It corresponds to {format_name(group + equivalent)}, which this recipe does not have."
    else:
        advice = _NOT_NEEDED.get(leaf) or suggest(format_name(name), [format_name(known) for known in known_names])
    return f"Unknown setting {format_name(name)}. {advice}"
