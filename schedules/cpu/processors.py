"""What the plans and emitters need to know about each kind of processor."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Processor:
    family: str
    level: str | None  # LLVM's name for the instruction set, if the family has several
    vector_bytes: int
    converts_float16: bool = True
    fuses: bool = True  # multiplies and adds with one rounding
    # AMD's adders also convert, so a float16 sum is a quarter quicker on its multipliers.
    adders_convert: bool = False
    scales: bool = False  # multiplies by any power of two in one instruction
    in_step: int = 4  # registers that go through a long function together; more would spill

    @property
    def llvm_target(self) -> dict[str, Any]:
        features = {"mcpu": self.level} if self.level else {"mattr": ["+neon"]}
        return {"kind": "llvm", "mtriple": f"{self.family}-linux-gnu", **features}


PROCESSORS = {
    "x86-64-v2": Processor("x86_64", "x86-64-v2", 16, converts_float16=False, fuses=False),
    "x86-64-v3": Processor("x86_64", "x86-64-v3", 32, adders_convert=True),
    "x86-64-v4": Processor("x86_64", "x86-64-v4", 64, adders_convert=True, scales=True, in_step=8),
    "aarch64": Processor("aarch64", None, 16),
}
