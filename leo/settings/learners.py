"""Settings of networks, optimizers and objectives, with the conversions to the arguments of those parts."""

from typing import Annotated, Any

from jaxtyping import PRNGKeyArray, PyTree
from pydantic import Field

from leo.agents import Learner, Ramp, make_optimizer, natural_loss, squared_error
from leo.agents.optimizers import OPTIMIZERS
from leo.envs import Task
from leo.fields import OneHot, get_fields
from leo.losses import Regression
from leo.nets import Network, Trunk, has_maps, make_trunk
from leo.nets.pixels import get_image_shapes
from leo.settings.options import Count, Fraction, Idle, Options, Positive, Section, Weight, Whole, one_of


class TrunkOptions(Options):
    """The arguments of `nets.make_trunk`, and the initial value of the head."""

    help_section = Section.NETWORK

    width: Count = 256
    """Units in each dense layer."""
    layers: Count = 2
    """Number of dense layers in the trunk."""
    conv_features: Whole = 0
    """Channels of a 3×3 convolution over the observation's maps. 0 flattens the maps."""
    layer_norm: bool = True
    """Apply LayerNorm before each ReLU."""
    normalise_inputs: bool = True
    """Standardise each input by its running mean and variance."""
    siren_frequency: Weight = 0.0
    """Frequency of sine activations in the first layer (SIREN), for low-dimensional coordinates. 0 uses ReLU."""
    thermometer: bool = True
    """Use a thermometer encoding, not one-hot, for ordered categories such as counts."""
    strided: bool = True
    """Encode uint8 images with strided convolutions."""
    matmul_mode: Annotated[str, one_of("matmul_mode", "auto", "sparse", "dense")] = "auto"
    """Kernels for one-hot inputs and the head: sparse, dense, or auto (by backend). They compute the same values."""
    initial_value: float | None = 0.02
    """Initial output of the value head. None is a random orthogonal initialisation."""

    @property
    def dense(self) -> bool | None:
        """`matmul_mode` as the argument `dense` of networks."""
        return {"auto": None, "sparse": False, "dense": True}[self.matmul_mode]

    @property
    def trunk_options(self) -> dict[str, Any]:
        """The keyword arguments of `nets.make_trunk`."""
        names = {"conv_features", "layer_norm", "normalise_inputs", "siren_frequency", "thermometer", "strided"}
        return self.model_dump(include=names) | {"dense": self.dense}

    def make_trunk(self, example: PyTree, key: PRNGKeyArray, **options: Any) -> Trunk:
        """The trunk for inputs like `example`. Further `options`, such as `memory`, go to `nets.make_trunk`."""
        return make_trunk(example, self.width, self.layers, **self.trunk_options | options, key=key)

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if not has_maps(task.example_obs):
            yield "conv_features", "the observation has no field of shape [height, width, channels]"
        elif self.conv_features:
            yield "siren_frequency", "the first layer is a convolution"
        if not get_image_shapes(task.example_obs):
            yield "strided", "the observation has no uint8 image of 16×16 pixels or more"
        if not any(isinstance(field, OneHot) and field.ordered for field in get_fields(task.example_obs)):
            yield "thermometer", "the observation has no OneHot that is ordered"


class LearnerOptions(TrunkOptions):
    """A trunk, its optimizer and the discount."""

    help_section = Section.OPTIMIZER

    gamma: Annotated[Fraction, Section.OBJECTIVE] = 0.99
    """Discount factor."""
    optimizer: Annotated[str, one_of("optimizer", *OPTIMIZERS)] = "soap"
    """adam, radam, or soap (Adam in the eigenbasis of the gradient covariance over the hidden units)."""
    soap_refresh: Count = 10
    """Gradient steps between updates of SOAP's eigenbasis."""
    learning_rate: Positive = 4e-3
    """Initial learning rate."""
    anneal: bool = True
    """Anneal the learning rate linearly to 0 over the run."""
    adam_eps: Positive = 1e-10
    """The optimizer's epsilon."""
    weight_decay: Weight = 0.02
    """Decoupled weight decay of the weight matrices."""
    max_grad_norm: Weight = 0.0
    """Clip gradients to this global norm. 0 disables clipping."""
    epochs: Count = 1
    """Passes over each rollout."""
    minibatch_size: Count | None = None
    """Samples in a gradient step. None is up to 1,024, and fewer if a short run needs more gradient steps."""

    @property
    def optimizer_options(self) -> dict[str, Any]:
        """The keyword arguments of `agents.make_optimizer`."""
        options = self.model_dump(include={"weight_decay", "max_grad_norm"})
        return options | {"eps": self.adam_eps, "refresh": self.soap_refresh}

    @property
    def fit_options(self) -> dict[str, Any]:
        """The keyword arguments of `agents.Learner`."""
        schedule = Ramp(1.0, 0.0 if self.anneal else 1.0)
        return {"minibatch_size": self.minibatch_size, "epochs": self.epochs, "schedule": schedule}

    def make_learner[Net: Network](self, network: Net, updates: int) -> Learner[Net]:
        """The learner that optimizes `network` in a run of `updates` updates."""
        optimizer = make_optimizer(self.optimizer, self.learning_rate, **self.optimizer_options)
        return Learner(network, optimizer, updates=updates, **self.fit_options)

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if self.optimizer != "soap":
            yield "soap_refresh", f"the optimizer is {self.optimizer}"


class ContinuousOptions(LearnerOptions):
    """A learner with continuous actions."""

    help_section = Section.OBJECTIVE

    bc_weight: Weight = 0.0
    """Weight of the actor's behaviour-cloning loss, for data sets."""


class QOptions(LearnerOptions):
    """A Q network and its targets."""

    help_section = Section.OBJECTIVE

    cql_weight: Weight = 0.0
    """Weight of the CQL regulariser, for data sets."""
    td_lambda: Fraction = 0.0
    """λ of the Q(λ) targets. 0 gives one-step targets."""
    cross_entropy: bool = True
    """Fit the values of binary goals by cross-entropy, not squared error."""
    dueling: Annotated[bool, Section.NETWORK] = False
    """Add a learned state value for each goal to all of its action values."""

    @property
    def regression(self) -> Regression:
        """`cross_entropy` as the argument `regression` of objectives."""
        return natural_loss if self.cross_entropy else squared_error

    @property
    def head_options(self) -> dict[str, Any]:
        """The keyword arguments of `nets.GoalQ`."""
        return {"initial_value": self.initial_value, "dueling": self.dueling}

    @property
    def td_options(self) -> dict[str, Any]:
        """The keyword arguments of `agents.GoalTD`, apart from `gamma`."""
        return {"lambda_": self.td_lambda, "regression": self.regression, "cql_weight": self.cql_weight}

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if run.rollout_length == 1:
            yield "td_lambda", "rollout_length is 1"
        if not any(task.goals.bounded_mask):
            yield "cross_entropy", "every goal has real rewards"


class LeoOptions(QOptions):
    """An all-goals network and its targets."""

    help_section = Section.OBJECTIVE

    action_gap: Annotated[float, Field(ge=0, lt=1)] = 0.85
    """Advantage learning: subtract this fraction of max Q(s) - Q(s, a) from each target."""
    inverse_value_exponent: Fraction = 0.5
    """Weight the error of a binary goal by (value + 0.01) ** -exponent, so that distant goals count more."""
    correct_lambda_bias: bool = True
    """Anneal td_lambda to 0 late in the run, and without replay cut traces by goal, so that values are unbiased."""
    action_term: Annotated[bool, Section.NETWORK] = False
    """Add a learned term for each action, shared by all goals."""
    head_rank: Annotated[Whole, Section.NETWORK] = 0
    """Size of a linear bottleneck that makes the head cheaper. 0 is no bottleneck."""

    @property
    def head_options(self) -> dict[str, Any]:
        """The keyword arguments of `nets.AllGoalsQ`."""
        return super().head_options | {"action_term": self.action_term, "rank": self.head_rank, "dense": self.dense}

    @property
    def td_options(self) -> dict[str, Any]:
        """The keyword arguments of `agents.AllGoalsTD`, apart from `gamma`."""
        names = {"action_gap", "inverse_value_exponent", "correct_lambda_bias"}
        return super().td_options | self.model_dump(include=names)

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        if not any(task.goals.bounded_mask):
            yield "inverse_value_exponent", "every goal has real rewards"
        if self.td_lambda == 0 or run.rollout_length == 1:
            yield "correct_lambda_bias", "the targets are one-step"


class PPOOptions(LearnerOptions):
    """An actor-critic and PPO's loss."""

    help_section = Section.OBJECTIVE

    actor_layers: Annotated[Whole, Section.NETWORK] = 1
    """Number of dense layers that only the policy uses."""
    critic_layers: Annotated[Whole, Section.NETWORK] = 1
    """Number of dense layers that only the value function uses."""
    gae_lambda: Fraction = 0.95
    """λ of generalised advantage estimation."""
    clip: Positive = 0.2
    """Clipping range of the probability ratio and of the value."""
    entropy_weight: Weight = 0.005
    """Weight of the entropy bonus."""
    value_weight: Weight = 0.5
    """Weight of the value loss."""

    @property
    def head_options(self) -> dict[str, Any]:
        """The keyword arguments of `nets.ActorCritic`."""
        return self.model_dump(include={"initial_value", "actor_layers", "critic_layers", "layer_norm"})

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        yield "post_goal_random_steps", "PPO learns only from its own actions"
        if run.rollout_length == 1:
            yield "gae_lambda", "rollout_length is 1"


class ActorOptions(ContinuousOptions):
    """A deterministic actor that maximises a critic, and its exploration noise."""

    help_section = Section.OBJECTIVE

    action_penalty: Weight = 1e-3
    """Weight of the L2 penalty on the actor's output before the tanh."""
    noise_start: Annotated[Weight, Section.EXPLORATION] = 1.0
    """Initial standard deviation of the action noise."""
    noise_end: Annotated[Weight, Section.EXPLORATION] = 0.3
    """Standard deviation of the action noise in the second half of the run."""

    @property
    def noise(self) -> Ramp:
        """The schedule of the standard deviation."""
        return Ramp(self.noise_start, self.noise_end, 0.5)


class TD3Options(ActorOptions):
    """An actor and twin critics, with target networks."""

    help_section = Section.OBJECTIVE

    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.05
    """Polyak averaging rate of the target networks, for each gradient step."""
    smoothing: Weight = 0.2
    """Standard deviation of the target policy smoothing noise."""


class FactoredOptions(ContinuousOptions):
    """An actor, and a critic that compares embeddings."""

    rank: Annotated[Count, Section.NETWORK] = 64
    """Size of the embeddings."""

    def idle(self, task: Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        yield "initial_value", "values are distances between embeddings"
