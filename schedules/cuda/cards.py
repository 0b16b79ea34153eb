"""What the plans need to know about a card, from its architecture."""

from dataclasses import dataclass

from tbekit.descriptors.sizes import KIB
from tbekit.runtime.hardware import compute_capability

WARP = 32
LOAD_BYTES = 16
PORTABLE_CLUSTER = 8  # a partitioned card, or a smaller one, may refuse more


@dataclass(frozen=True)
class Card:
    multiprocessors: int  # of the largest common card of the architecture
    threads: int  # that one multiprocessor holds
    shared_bytes: int  # that one block can have
    largest_cluster: int = 1
    overlaps_launches: bool = False
    least_shared_bytes: int = 0  # where later cards that run its code have less


CARDS = {
    75: Card(72, 1024, 64 * KIB),
    80: Card(108, 2048, 163 * KIB, least_shared_bytes=99 * KIB),
    86: Card(84, 1536, 99 * KIB),
    89: Card(142, 1536, 99 * KIB),
    90: Card(132, 2048, 227 * KIB, 16, True),
    100: Card(148, 2048, 227 * KIB, 16, True),
    110: Card(20, 1536, 99 * KIB, 8, True),
    120: Card(188, 1536, 99 * KIB, 8, True),
}


def card_of(arch: str) -> Card:
    """The newest known card that is no newer than `arch`."""
    return CARDS[max(known for known in CARDS if known <= compute_capability(arch))]
