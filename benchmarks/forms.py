"""The other forms in which a case is timed beside its fixed kernel."""

from collections.abc import Sequence

from benchmarks.cases import Case
from tbekit.descriptors import dtypes
from tbekit.descriptors.layouts import Layout

# Name: the contender that times it.
FORMS = {
    "batch": "tbekit:batch",
    "dynamic": "tbekit:dynamic",
    "invariant": "tbekit:invariant",
    "functional": "tbekit.functional",
    "torch": "tbekit.torch",
}
DYNAMIC_FORMS = ("batch", "dynamic")
KERNEL_FORMS = (*DYNAMIC_FORMS, "invariant")
INTERFACES = (FORMS["functional"], FORMS["torch"])
_ANY_TYPE = ("sum", "prod", "max", "min", "any", "all", "argmax", "argmin")
_FLOATS_ONLY = ("mean", "l1", "l2", "lp_norm", "logsumexp", "softmax", "log_softmax")


def has_function(case: Case) -> bool:
    """Whether one call of the interfaces, with its default result type, computes the case."""
    offered = _ANY_TYPE + _FLOATS_ONLY * dtypes.is_float(case.dtype)
    return case.math in offered and not case.quantized and not case.out_dtype


def open_axes(case: Case, form: str) -> list[int]:
    """The logical axes that are -1. Those cut in blocks stay fixed, since padding hides them."""
    wanted = {"batch": [0], "dynamic": range(len(case.shape))}.get(form, [])
    layouts = (case.layout, case.result_layout)
    return [axis for axis in wanted if all(len(x.physical_axes([axis])) < 2 for x in layouts)]


def stated_shape(layout: Layout, axes: list[int]) -> tuple[int, ...]:
    return tuple(-1 if digit.axis in axes else digit.extent for digit in layout.digits)


def kernel_forms(case: Case, forms: Sequence[str]) -> list[str]:
    """Those of `forms` that give the case a kernel of their own."""
    return [form for form in forms if form == "invariant" or open_axes(case, form)]
