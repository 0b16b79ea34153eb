"""Seeded random calls. They use `random`, whose streams do not change with NumPy's version."""

import math
from dataclasses import replace

from harness.calls import (
    ARG_OPS,
    INPUT_DTYPES,
    NUMBERS,
    QUANTIZED_OPS,
    SOFTMAX_OPS,
    blocked,
    case,
    opened,
    tensor,
)
from tbekit.reference.formats import BLOCKED

# Vector, warp and block widths, their neighbours, and primes.
EXTENTS = (1, 2, 3, 4, 5, 7, 8, 13, 15, 16, 17, 31, 32, 33, 49, 64, 97, 128, 255, 256, 1000, 4099)
# Short enough for the plans that unroll an axis, or that treat it as absent.
SHORT_EXTENTS = (1, 1, 2, 3, 3, 4, 5, 6, 7, 8, 10, 16)
PLAIN_FORMATS = {4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}
KEEP_THEIR_OUTPUT_TYPE = (*ARG_OPS, *SOFTMAX_OPS, "reduce_any_d", "reduce_all_d")


def random_shape(rng, rank, elements):
    shape = []
    for _ in range(rank):
        room = elements / math.prod(shape) / 2 ** (rank - len(shape) - 1)
        shape.append(rng.choice([n for n in EXTENTS if n <= max(room, 1)]))
    rng.shuffle(shape)
    return tuple(shape)


def varied_shapes(rng, bounds, count, elements):
    """Shapes within each axis's (low, high), with up to `elements` if the bounds allow.

    First come the least, and each axis alone at its least. Then each axis is long beside short
    ones, and the rest are random, with sizes spread evenly on a logarithmic scale.
    """
    free = [axis for axis, (low, high) in enumerate(bounds) if low < high]

    def drawn(room, short=(), least=()):
        shape = [low for low, _ in bounds]
        rest = [axis for axis in free if axis not in (*short, *least)]
        rng.shuffle(rest)
        for axis in (*short, *rest):
            most = room / math.prod(max(n, 1) for other, n in enumerate(shape) if other != axis)
            if axis in short or axis != rest[-1]:
                choices = SHORT_EXTENTS if axis in short else EXTENTS
                extent = rng.choice([n for n in choices if n <= max(most, 1)])
            else:
                step = rng.choice([n for n in (1, 1, 1, 2, 4, 8, 16, 1024) if n <= max(most, 1)])
                extent = max(int(most * rng.uniform(0.5, 1)) // step, 1) * step
            shape[axis] = int(min(max(extent, bounds[axis][0]), bounds[axis][1]))
        return tuple(shape)

    shapes = [drawn(1, least=free), drawn(1), *(drawn(100, least=[axis]) for axis in free)]
    shapes += [drawn(elements, short=[a for a in free if a != axis]) for axis in free]
    while len(shapes) < count:
        short = [axis for axis in free if rng.random() < 0.25]
        shapes.append(drawn(elements ** rng.uniform(0.15, 1), short))
    return list(dict.fromkeys(shapes))


def random_plain(rng, dtype):
    return tensor(random_shape(rng, rng.randint(1, 5), 10 ** rng.uniform(2.5, 6)), dtype)


def random_laid_out(rng, dtype):
    """A blocked tensor, or a plain one stored in another order than its original."""
    format = rng.choice([*BLOCKED, "permuted"])
    rank = {"NC1HWC0": 4, "FRACTAL_NZ": rng.randint(2, 4), "permuted": rng.randint(4, 5)}
    shape = random_shape(rng, rank.get(format, 5), 10 ** rng.uniform(2.5, 4.5))
    if format == "permuted":
        format, ori_format = rng.sample(PLAIN_FORMATS[len(shape)], 2)
    else:
        ori_format = "ND" if format == "FRACTAL_NZ" else rng.choice(PLAIN_FORMATS[len(shape)])
    return blocked(format, shape, ori_format, dtype, rng.choice([8, 16, 32]))


def random_axes(rng, op, x):
    original = op in (*SOFTMAX_OPS, "reduction") or (
        op == "square_sum_v1" and x.get("format") == "FRACTAL_NZ"
    )
    rank = len(x.get("ori_shape", x["shape"]) if original else x["shape"])
    if op == "bias_add_grad":
        return rng.choice(["NCHW", "NHWC"]) if rank > 1 else "NHWC"
    if op in (*ARG_OPS, "reduction"):
        return rng.randrange(-rank, rank)
    count = rng.randint(1, rng.randint(1, rank))
    return [axis - rng.choice([0, rank]) for axis in rng.sample(range(rank), count)]


def random_quantization(rng, dtype):
    zero_point = rng.randrange(256) - (128 if dtype == "int8" else 0)
    return {"scale": rng.choice([0.004, 0.05, 0.125, 0.7]), "zero_point": zero_point}


def random_call(rng):
    """Any operator, type, layout, axes and options."""
    op = rng.choice(sorted(INPUT_DTYPES.keys() - {"custom_l2_loss"}))
    quantized = op in QUANTIZED_OPS and rng.random() < 0.25
    dtype = rng.choice(["int8", "uint8"] if quantized else INPUT_DTYPES[op])
    x = (random_laid_out if rng.random() < 0.35 else random_plain)(rng, dtype)
    options = {}
    if quantized:
        x |= random_quantization(rng, dtype)
    elif op not in KEEP_THEIR_OUTPUT_TYPE and rng.random() < 0.25:
        options["out"] = rng.choice(NUMBERS)
    if op not in (*SOFTMAX_OPS, "l2_loss", "bias_add_grad"):
        options["keepdims"] = rng.random() < 0.5
    if op in SOFTMAX_OPS:
        options["beta"] = rng.choice([1.0, 1.0, 0.3, 2.0])
    if op == "lp_norm":
        options["p"] = rng.choice([0, 1, 2, 3, 1.5, -2, "inf", "-inf"])
    if op == "reduction":
        options |= {"operation": rng.randint(1, 4), "coeff": rng.choice([1.0, -0.3])}
    return case(op, x, random_axes(rng, op, x), **options)


def random_dynamic_call(rng):
    """A random call with -1 for some of its logical axes, and at times with ranges."""
    fixed = random_call(rng)
    x, *rest = fixed.args
    rank = len(x.get("ori_shape", x["shape"]))
    dynamic = opened(x, rng.sample(range(rank), rng.randint(1, min(rank, 3))))
    if rng.random() < 0.3:
        dynamic["range"] = [
            (rng.choice([0, 1, n]), rng.choice([None, n + 1, 50 * n])) for n in x["shape"]
        ]
    return replace(fixed, args=(dynamic, *rest))
