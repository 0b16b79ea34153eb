"""Cheaper ways to compute the same values, found from the structure of the graph."""

from collections import Counter

from tbekit.descriptors.dtypes import HALVES, QUANTIZABLE, integer_range, is_float, itemsize
from tbekit.schedules import nodes
from tbekit.schedules.formulas import op, reciprocal, select
from tbekit.schedules.nodes import Node, cast, const, node
from tbekit.schedules.problem import Problem


def mark_shifted_exponentials(problem: Problem) -> Problem:
    """exp(x - max x) cannot overflow. Its use says how many of its digits matter."""
    short = all(store.access.buffer.dtype in (*HALVES, *QUANTIZABLE) for store in problem.stores)
    stored = set(nodes.walk((s.value for s in problem.stores), lambda value: value.op != "reduce"))
    summed = not any(value.op == "exp" for value in stored)

    def rule(value: Node) -> Node:
        if value.op != "exp" or not _is_nonpositive(value.args[0]):
            return value
        use = "half" if short else "sum" if summed else None
        return node(
            "exp_nonpositive",
            value.dtype,
            *value.args,
            attr=use if value.dtype == "float32" else None,
        )

    return problem.rewritten(rule)


def _is_nonpositive(value: Node) -> bool:
    while value.op == "mul" and value.args[1].op == "const" and value.args[1].attr >= 0:
        value = value.args[0]
    if value.op != "sub" or value.args[1].op != "part":
        return False
    reduction = value.args[1].args[0]
    return reduction.attr.kind in ("max", "larger") and reduction.args == value.args[:1]


def _deciding(problem: Problem) -> set[Node]:
    """The values on their way to a comparison, a rounding or an integer, where 6 / 3 must be 2."""

    def jumps(value: Node) -> bool:
        return value.op in ("floor", "ceil", "trunc", "round") or not is_float(value.dtype)

    return set(nodes.walk(filter(jumps, problem.nodes)))


def cheapen_smooth_values(problem: Problem) -> Problem:
    """Spend a unit or two of float32's accuracy where the work is done for every element.

    A division by a row value becomes a multiplication. If every result is a half, other divisions
    and exp are marked "rough", for a target that has quicker forms of them.
    """
    for_halves = all(store.access.buffer.dtype in HALVES for store in problem.stores)
    hot = problem.elements if problem.reduced else frozenset(problem.nodes)
    smooth = {value for value in hot - _deciding(problem) if value.dtype == "float32"}
    done: dict[Node, Node] = {}
    for old in problem.nodes:
        args = [done[arg] for arg in old.args]
        if old in smooth and old.op == "div" and old.args[1] not in hot and args[1].op != "const":
            done[old] = _by_reciprocal(*args)
        else:
            rough = for_halves and old in smooth and old.op in ("exp", "div")
            done[old] = node(old.op, old.dtype, *args, attr="rough" if rough else old.attr)
    return problem.with_values([done[store.value] for store in problem.stores])


def _by_reciprocal(value: Node, divisor: Node) -> Node:
    # Both are scaled where the reciprocal would leave the normal numbers.
    size = op("abs", divisor)
    scale = select(op("gt", size, 2.0**100), 2.0**-24, const(1, "float32"))
    scale = select(op("lt", size, 2.0**-100), 2.0**24, scale)
    return op("mul", op("mul", value, scale), reciprocal(op("mul", divisor, scale)))


def defer_chosen_sums(problem: Problem) -> Problem:
    """A sum that only some rows choose gets a sweep of its own, which the others can skip."""
    uses = Counter(arg for value in problem.nodes for arg in value.args)
    uses.update(store.value for store in problem.stores)
    deferred: dict[Node, Node] = {}
    for value in problem.nodes:
        if value.op != "select" or value in problem.elements:
            continue
        flag, total, _ = value.args
        is_sum = total.op == "part" and total.args[0].attr.kind == "add"
        if is_sum and uses[total] == 1 and problem.depths[flag] == problem.depths[total]:
            [term], combiner = total.args[0].args, total.args[0].attr
            wanted = select(flag, term, const(0, term.dtype))
            deferred[total] = nodes.part(node("reduce", term.dtype, wanted, attr=combiner))
    return problem.with_values(nodes.substitute([s.value for s in problem.stores], deferred))


def leaves_out_peaks(term: Node) -> bool:
    """Whether it is exp(x - max x), but 0 where x is the maximum."""
    if term.op != "select" or term.args[2].op != "exp_nonpositive":
        return False
    test, at_peak, power = term.args
    is_peak = test.op == "ge" and test.args[0] is power.args[0] and nodes.is_zero(test.args[1])
    return is_peak and nodes.is_zero(at_peak)


def round_products(problem: Problem) -> Problem:
    """Keep products from being fused into sums, which a compiler does differently in each plan."""

    def rule(value: Node) -> Node:
        fusable = value.op in ("mul", "log", "tanh", "erf") and is_float(value.dtype)
        return op("fence", value) if fusable else value

    return problem.rewritten(rule)


def compare_bytes_once(problem: Problem) -> Problem:
    """The max or min of (byte != 0) is (the max or min of the unsigned bytes) != 0."""

    def rule(value: Node) -> Node:
        if value.op != "part" or value.args[0].attr.kind not in ("max", "min"):
            return value
        kind, [flag] = value.args[0].attr.kind, value.args[0].args
        if flag.op != "cast" or flag.args[0].op != "ne" or is_float(flag.dtype):
            return value
        byte, other = flag.args[0].args
        if itemsize(byte.dtype) != 1 or other is not const(0, byte.dtype):
            return value
        extreme = nodes.reduce_by(kind, 0 if kind == "max" else 255, cast(byte, "uint8"))
        return cast(node("ne", "bool", extreme, const(0, "uint8")), value.dtype)

    return problem.rewritten(rule)


def compare_halves_as_integers(problem: Problem) -> Problem:
    """Take a lone max or min of half-precision numbers on their bits, at twice the lanes."""

    def ordered(bits: Node) -> Node:
        """Sign and magnitude to two's complement, and back."""
        sign = node("shift_right", "int16", bits, const(15, "int16"))
        return node(
            "bit_xor", "int16", bits, node("bit_and", "int16", sign, const(2**15 - 1, "int16"))
        )

    def rule(value: Node) -> Node:
        if value.op != "part" or (kind := value.args[0].attr.kind) not in ("max", "min"):
            return value
        [source] = value.args[0].args
        load = source.args[1] if source.op == "select" else source
        if load.op != "load" or (half := load.attr.buffer.dtype) not in HALVES:
            return value
        if source is not load and source.args[2] is not const(
            value.args[0].attr.identities[0], "float32"
        ):
            return value
        # The NaNs at the losing end wrap round to the winning one.
        nans = 2**10 - 1 if half == "float16" else 2**7 - 1
        shift = const(-nans if kind == "max" else nans, "int16")
        key = node(
            "add", "int16", ordered(cast(node("load", "uint16", attr=load.attr), "int16")), shift
        )
        worst = integer_range("int16")[kind == "min"]
        if source is not load:
            key = node("select", "int16", source.args[0], key, const(worst, "int16"))
        best = ordered(node("sub", "int16", nodes.reduce_by(kind, worst, key), shift))
        return node("from_half", "float32", cast(best, "uint16"), attr=half)

    return problem.rewritten(rule) if len(problem.sweeps) == 1 else problem


def copy_halves_as_bits(problem: Problem) -> Problem:
    """A half-precision number that is only moved, or replaced by 0, needs no conversion."""

    def as_bits(value: Node, dtype: str) -> Node | None:
        if value.op == "load" and value.attr.buffer.dtype == dtype and dtype in HALVES:
            return node("load", "uint16", attr=value.attr)
        zeroed = (
            value.op == "select" and value.args[2].op == "const" and repr(value.args[2].attr) == "0"
        )
        if zeroed and (bits := as_bits(value.args[1], dtype)):
            return node("select", "uint16", value.args[0], bits, const(0, "uint16"))
        return None

    stores = problem.stores
    return problem.with_values([as_bits(s.value, s.access.buffer.dtype) or s.value for s in stores])
