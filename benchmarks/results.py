"""The record of one run, and its JSON file."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.libraries import PEERS


@dataclass
class Row:
    """One case. Keys are library names; an extra tbekit kernel is "tbekit:<tag>"."""

    case: Case
    build_seconds: float | None = None
    micros: dict[str, float] = field(default_factory=dict)
    host_micros: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # the plan, or a peer's fastest call
    errors: dict[str, str] = field(default_factory=dict)
    launches: int = 1  # of the fixed kernel, on a GPU
    builds: dict[str, tuple[str, float]] = field(default_factory=dict)  # form: kernel, seconds

    @property
    def host_label(self) -> str:
        return self.case.name + f" ({self.launches} launches)" * (self.launches > 1)

    def bandwidth(self, name: str) -> float | None:
        """In GB/s, counting one read of the input and one write of the output."""
        micros = self.time(name)
        return (self.case.input_bytes + self.case.output_bytes) / micros / 1e3 if micros else None

    def record(self, library: str, micros: float, note: str) -> None:
        if micros < self.micros.get(library, math.inf):
            self.micros[library], self.notes[library] = micros, note

    @property
    def best_peer(self) -> str | None:
        peers = (name for name in self.micros if name in PEERS)
        return min(peers, key=self.micros.__getitem__, default=None)

    def time(self, name: str) -> float | None:
        """A library's time, the "best" peer's, or the "floor", which no peer lies under."""
        best = self.micros[self.best_peer] if self.best_peer else None
        if name == "floor" and name in self.micros:
            return min(self.micros[name], best or math.inf)
        return best if name == "best" else self.micros.get(name)

    def ratio(self, above: str, below: str) -> float | None:
        top, bottom = self.time(above), self.time(below)
        return top / bottom if top and bottom else None


@dataclass
class Run:
    target: str
    suite: str
    command: str
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    borrowed: str = ""  # names the other run that some times come from

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(path.name + ".part")
        draft.write_text(json.dumps(asdict(self), indent=1))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        fields = json.loads(path.read_text())
        rows = [Row(**row | {"case": Case.from_json(row["case"])}) for row in fields["rows"]]
        return cls(**fields | {"rows": rows})

    def borrow(self, path: Path) -> None:
        """Fill in the libraries that this run left out from a saved one."""
        saved = Run.load(path)
        self.borrowed = f"{path} ({saved.hardware})"
        earlier = {row.case: row for row in saved.rows}
        for row in self.rows:
            for name, micros in earlier.get(row.case, row).micros.items():
                if not name.startswith("tbekit") and name not in row.micros | row.errors:
                    row.micros[name] = micros
