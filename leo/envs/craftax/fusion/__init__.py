"""Rewrites a game's step so that XLA can fuse it into few GPU kernels. Craftax's code stays the only copy of the rules.

Under `vmap`, each indexed update of a tiny array, each loop iteration and each key split is a kernel of its own. The
rewrite evaluates the step's jaxpr with loops unrolled, small arrays as scalars, indexed updates deferred, and all
random numbers from one batched hash. What remains is mostly elementwise, with one shape.
"""

from leo.envs.craftax.fusion.interpreter import call_fused

__all__ = ["call_fused"]
