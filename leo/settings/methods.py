"""Settings of exploration, recurrence, replay, relabelling and distillation."""

from typing import Annotated, Any

from leo.agents import Ramp
from leo.envs import Task
from leo.settings.learners import LeoOptions
from leo.settings.options import Count, Fraction, Idle, Options, Section, Weight, Whole, one_of


class EpsilonOptions(Options):
    """Epsilon-greedy exploration."""

    help_section = Section.EXPLORATION

    epsilon_start: Fraction = 0.2
    """Initial probability of a random action."""
    epsilon_end: Fraction = 0.01
    """Final probability of a random action."""
    exploration_fraction: Fraction = 0.5
    """Fraction of the run over which epsilon is annealed."""

    @property
    def epsilon(self) -> Ramp:
        """The schedule of epsilon."""
        return Ramp(self.epsilon_start, self.epsilon_end, self.exploration_fraction)

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if self.epsilon_start == self.epsilon_end:
            yield "exploration_fraction", "epsilon_start equals epsilon_end"
        elif not self.exploration_fraction:
            yield "epsilon_start", "exploration_fraction is 0"


class MemoryOptions(Options):
    """A recurrent trunk."""

    help_section = Section.NETWORK

    memory: Whole = 0
    """Size of a GRU's hidden state, which is reset at the end of an episode. 0 is no GRU."""


class ReplayOptions(Options):
    """Replay of sequences of `rollout_length` steps."""

    help_section = Section.REPLAY

    replay_sequences: Whole = 0
    """Sequences sampled uniformly from the replay buffer for each update."""
    replay_size: Count = 200_000
    """Capacity of the replay buffer, in transitions."""
    rare_replay_sequences: Whole = 0
    """Sequences in which a rare goal is achieved, sampled for each update."""
    rare_replay_size: Count = 200_000
    """Capacity of the buffer of rare sequences, in transitions."""

    def find_undersized_buffers(self, transition_count: int) -> set[str]:
        """The names of the capacities of the buffers in use that are below `transition_count`."""
        in_use = {"replay_size": self.replay_sequences, "rare_replay_size": self.rare_replay_sequences}
        return {name for name, sequences in in_use.items() if sequences and getattr(self, name) < transition_count}

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if not self.replay_sequences:
            yield "replay_size", "replay_sequences is 0"
        if not self.rare_replay_sequences:
            yield "rare_replay_size", "rare_replay_sequences is 0"


class HindsightOptions(Options):
    """Hindsight relabelling."""

    help_section = Section.OBJECTIVE

    her: Annotated[str, one_of("relabelling strategy", "future", "final", "achieved", "random", "mixed")] = "future"
    """Relabelling strategy: future, final, achieved, random, or mixed (achieved and random)."""
    her_goals: Count = 2
    """Number of relabelled goals for each transition."""
    her_random_share: Fraction = 0.0
    """Fraction of the relabelled goals that are sampled uniformly from the discovered goals."""
    her_per_trajectory: bool = False
    """Sample goals once for each trajectory, not for each transition."""

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if self.her == "random":
            yield "her_random_share", "her is random, so every relabelled goal is random"


class MixOptions(Options):
    """How the values of a LEO network and a UVFA are combined to act."""

    help_section = Section.OBJECTIVE

    mix: Annotated[str, one_of("mix", "linear", "max", "min")] = "linear"
    """How the teacher's and the student's Q-values are combined to act: linear, max or min."""
    alpha: Fraction = 0.3
    """The teacher's weight in a linear mix."""
    alpha_end: Fraction | None = None
    """Final value of alpha, which is annealed over the run. None keeps it constant."""

    @property
    def leo_share(self) -> Ramp:
        """The schedule of alpha."""
        return Ramp(self.alpha, self.alpha if self.alpha_end is None else self.alpha_end)

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if self.mix != "linear":
            yield from ((name, f"mix is {self.mix}") for name in ("alpha", "alpha_end"))


class CloningOptions(Options):
    """Cloning of the teacher's action and value for the commanded goal."""

    help_section = Section.OBJECTIVE

    clone_policy: Weight = 0.1
    """Weight of the cross-entropy to the teacher's action."""
    clone_value: Weight = 0.0
    """Weight of half the squared error to the teacher's value."""
    clone_temperature: Weight = 0.0
    """Temperature of the softmax over the teacher's Q-values. 0 clones the greedy action."""
    clone_end: Fraction = 0.0
    """Fraction of both cloning weights that remains at the end of the run."""

    @property
    def cloning_options(self) -> dict[str, Any]:
        """The keyword arguments of `agents.Cloning`."""
        weights = {"policy": self.clone_policy, "value": self.clone_value}
        return weights | {"temperature": self.clone_temperature, "schedule": Ramp(1.0, self.clone_end)}

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if not self.clone_policy:
            yield "clone_temperature", "clone_policy is 0"
        if not (self.clone_policy or self.clone_value):
            yield "clone_end", "clone_policy and clone_value are 0"


class DualOptions(ReplayOptions, MemoryOptions):
    """A LEO teacher, and its distillation into a student."""

    help_section = Section.OBJECTIVE

    teacher: LeoOptions = LeoOptions()
    """The LEO network."""
    distil: Weight = 0.0
    """Weight of distilling the teacher on one more goal for each sample, uniform over the discovered goals."""
    distil_end: Fraction = 1.0
    """Fraction of the distillation weight that remains at the end of the run."""

    @property
    def distillation_weight(self) -> Ramp:
        """The schedule of the distillation weight."""
        return Ramp(self.distil, self.distil * self.distil_end)

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if not self.distil:
            yield "distil_end", "distil is 0"
