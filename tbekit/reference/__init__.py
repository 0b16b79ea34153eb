"""Every operator in plain NumPy, and the comparison of a kernel with it.

Nothing here shares code with the kernels, their descriptors or the compiler, so a mistake
there cannot cancel itself out.
"""

from tbekit.reference.comparison import MismatchError, check, compare, evaluate
from tbekit.reference.samples import kinds_of_inputs, sample_inputs, sample_shape

__all__ = [
    "MismatchError",
    "check",
    "compare",
    "evaluate",
    "kinds_of_inputs",
    "sample_inputs",
    "sample_shape",
]
