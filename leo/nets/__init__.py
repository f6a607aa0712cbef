"""Networks: trunks over any pytree observation, all-goals networks, goal-conditioned networks and memory."""

from leo.fields import MultiHot, OneHot, RecurrentObs, to_vector
from leo.losses import to_value
from leo.nets.all_goals import AllGoalsNetwork, AllGoalsQ
from leo.nets.bounded import INITIAL_VALUE
from leo.nets.control import AllGoalsControl, Control, GoalControl
from leo.nets.factored import ContrastiveControl, FactoredValues
from leo.nets.factory import OrderedTrunk, make_trunk
from leo.nets.grouped_matmul import chosen_action_values
from leo.nets.head import AllGoalsHead
from leo.nets.matmul import product, product_dtype
from leo.nets.memory import Memory, RecurrentTrunk
from leo.nets.network import Frozen, Network, Trunk, trainable
from leo.nets.normalisation import InputNorm
from leo.nets.pixels import PixelTrunk
from leo.nets.q_map import QMap
from leo.nets.target import WithTarget
from leo.nets.trunks import ConvTrunk, MLPTrunk, has_maps
from leo.nets.uvfa import ActorCritic, GoalFeatures, GoalNetwork, GoalQ, Outputs
from leo.nets.validation import validate_networks
from leo.nets.wrappers import VectorTrunk, linen_trunk

__all__ = [
    "INITIAL_VALUE",
    "ActorCritic",
    "AllGoalsControl",
    "AllGoalsHead",
    "AllGoalsNetwork",
    "AllGoalsQ",
    "ContrastiveControl",
    "Control",
    "ConvTrunk",
    "FactoredValues",
    "Frozen",
    "GoalControl",
    "GoalFeatures",
    "GoalNetwork",
    "GoalQ",
    "InputNorm",
    "MLPTrunk",
    "Memory",
    "MultiHot",
    "Network",
    "OneHot",
    "OrderedTrunk",
    "Outputs",
    "PixelTrunk",
    "QMap",
    "RecurrentObs",
    "RecurrentTrunk",
    "Trunk",
    "VectorTrunk",
    "WithTarget",
    "chosen_action_values",
    "has_maps",
    "linen_trunk",
    "make_trunk",
    "product",
    "product_dtype",
    "to_value",
    "to_vector",
    "trainable",
    "validate_networks",
]
