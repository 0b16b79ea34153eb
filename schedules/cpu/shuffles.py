"""Moving values between lanes: transposes, and reductions across a vector.

Processors permute cheaply within 16-byte segments, so both work on segments first.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from tbekit.schedules.control import Expr, keep
from tbekit.schedules.folding import State

SEGMENT_BYTES = 16


def pick(vectors: Sequence[Expr], lanes: Sequence[int]) -> Expr:
    """The given lanes of the vectors laid end to end."""
    return keep(tirx.Shuffle(list(vectors), list(lanes)))


def joined(pieces: Sequence[Expr], lanes: int) -> Expr:
    return pieces[0] if len(pieces) == 1 else pick(pieces, range(lanes))


def evens_first(lanes: int) -> list[int]:
    return [*range(0, lanes, 2), *range(1, lanes, 2)]


def in_order(value: Expr, lanes: int) -> Expr:
    """Undoes `evens_first`."""
    return pick([value], list(map(evens_first(lanes).index, range(lanes))))


def _zips(lanes: int, unit: int, span: int) -> list[list[int]]:
    """Alternate `unit` lanes of two vectors within each `span`: the low halves, then the high."""
    return [
        [
            side * lanes + start + half + offset + lane
            for start in range(0, lanes, span)
            for offset in range(0, span // 2, unit)
            for side in (0, 1)
            for lane in range(unit)
        ]
        for half in (0, span // 2)
    ]


def transposed(vectors: Sequence[Expr], lanes: int) -> list[Expr]:
    """Transpose each square of n vectors by n neighbouring lanes, for n a power of two."""
    side, vectors = len(vectors), list(vectors)
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
        vectors = [pick(pair, order) for pair in pairs for order in _zips(lanes, 1, side)]
    return vectors


def reduced_across(
    rows: Sequence[State], lanes: int, itemsize: int, combine: Callable[[State, State], State]
) -> State:
    """Reduce the lanes of each row, and return the results as the lanes of one state.

    Rows share vectors as they shrink, so a group of them costs about two shuffles for each.
    """

    def halved(states: Sequence[State], orders: Sequence[Sequence[int]]) -> State:
        low, high = (tuple(pick(p, order) for p in zip(*states, strict=True)) for order in orders)
        return combine(low, high)

    count, segment = len(rows), min(lanes, SEGMENT_BYTES // itemsize)
    owners = [[row] * lanes for row in range(count)]
    while len(rows) > 1:
        shares_segment = count // len(rows) < segment
        orders = _zips(lanes, 1, segment) if shares_segment else _zips(lanes, segment, lanes)
        half = len(rows) // 2
        rows = [halved((rows[i], rows[i + half]), orders) for i in range(half)]
        owners = [[(owners[i] + owners[i + half])[k] for k in orders[0]] for i in range(half)]

    [state], [owner] = rows, owners
    # Within segments first, as above, so that a row's order is the same in a group of any size.
    near = max(1, segment // count)
    while len(owner) > count:
        span = near if near > 1 else len(owner) // count
        near, share = max(1, near // 2), span // 2
        places = [[lane for lane, o in enumerate(owner) if o == row] for row in range(count)]
        firsts = [k for k in range(len(owner) // count) if k % span < share]
        pairs = sorted((own[k], own[k + share]) for own in places for k in firsts)
        orders = [[pair[side] for pair in pairs] for side in (0, 1)]
        state, owner = halved([state], orders), [owner[lane] for lane in orders[0]]
    if count == 1:
        return state
    return tuple(pick([value], [owner.index(row) for row in range(count)]) for value in state)
