"""Float32 totals in front of float64 ones, since widening a sum costs as much as a small tree."""

from collections.abc import Callable, Sequence

from tbekit.schedules.control import Variable, typed, when
from tbekit.schedules.cpu.totals import Totals
from tbekit.schedules.folding import MOST_FLOAT32_UPDATES, Fold, RunningTotal

_UPDATES = MOST_FLOAT32_UPDATES - 1  # the way back from float64 is a rounding too


class Stages:
    """Counts the updates of some float32 totals. A drain empties one into its wide total."""

    def __init__(self, drains: Sequence[Callable[[], None]]) -> None:
        self._drains = drains
        self._updates = Variable(typed(0, "int32")) if drains else None

    def make_room(self) -> None:
        """Comes before each update."""
        if updates := self._updates:
            for _ in when(updates.get() >= _UPDATES):
                self.drain()
                updates.set(typed(0, "int32"))
            updates.set(updates.get() + 1)

    def drain(self) -> None:
        for drain in self._drains:
            drain()


def narrow_total(wide: Fold) -> RunningTotal:
    return RunningTotal(wide.unwidened(), wide.identity(wide.result_types))


def drain_register(narrow: RunningTotal, wide: RunningTotal) -> None:
    wide.add([narrow.state()])
    narrow.restart()


def drain_tile(narrow: Totals, wide: Totals) -> None:
    for vector in narrow.vectors():
        total = RunningTotal(wide.fold, wide.read(0, vector))
        total.add([narrow.read(0, vector)])
        wide.write(0, vector, total.state())
        narrow.write(0, vector, narrow.fold.identity(narrow.fold.total_types))
