"""Runs x86 kernels in Bochs, which has the AVX-512 that QEMU lacks. No system is booted.

The whole memory is laid out here, and read back when the call ends. A fault ends the emulator.
"""

import os
import re
import struct
import subprocess
from itertools import accumulate
from pathlib import Path

import numpy as np
import tvm_ffi

from tbekit.descriptors.sizes import round_up

MIB = 2**20
PAGE, SECTOR, CYLINDER = 2 * MIB, 512, 16 * 63 * 512
PAGE_TABLES, PROGRAM, STACK, LIBRARY, HEAP, JOB = (n * MIB for n in (2, 3, 5, 6, 16, 32))
MEMORY = 256 * MIB
BARE_TENSOR, CPU = 7, 1
SETTINGS = f"""
megs: {MEMORY // MIB}
cpu: model=corei7_skylake_x, reset_on_triple_fault=0
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest
floppya: 1_44=boot.img, status=inserted
boot: floppy
optramimage1: file=pages.img, address={PAGE_TABLES:#x}
optramimage2: file=program.img, address={PROGRAM:#x}
ata0-master: type=disk, path=disk.img, mode=flat
magic_break: enabled=1
panic: action=fatal
display_library: term
sound: driver=dummy
speaker: enabled=0
"""


def printed(*command):
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [line.split() for line in text.splitlines()]


def symbols(*options):
    return {line[2]: int(line[0], 16) for line in printed("nm", "--defined-only", *options)}


def compiled(source, address, folder, **places):
    """A file's code as it lies in memory from `address`, and its symbols."""
    flags = [f"-D{name}={place}" for name, place in places.items()]
    flags += ["-O1", "-ffreestanding", "-fno-pic", "-no-pie", "-nostdlib"]
    program, image = folder / "program.elf", folder / "program.img"
    source = Path(__file__).with_name(source)
    printed("cc", *flags, f"-Wl,--build-id=none,-N,-Ttext={address:#x}", source, "-o", program)
    printed("objcopy", "-Obinary", "-j.text", "-j.data", program, image)
    return image.read_bytes(), symbols(program)


def loaded(library, provided):
    """What a dynamic linker would make of a shared library."""
    content, image = library.read_bytes(), bytearray()
    for line in printed("readelf", "-lrW", library):
        if line[:1] == ["LOAD"]:
            offset, address, _, size, room = (int(number, 16) for number in line[1:6])
            image += bytes(round_up(address + room, SECTOR) - len(image))
            image[address : address + size] = content[offset : offset + size]
        elif len(line) > 2 and line[2].startswith("R_X86_64") and "DTPMOD" not in line[2]:
            own = "RELATIVE" in line[2]
            target = LIBRARY + int(line[3], 16) if own else provided.get(line[4].split("@")[0], 0)
            struct.pack_into("Q", image, int(line[0], 16), target)
    return image


def misreads(library):
    """Bochs 2.7 gives 0 for a 16-bit mask that is shifted by 15."""
    lines = map(" ".join, printed("objdump", "-d", library))
    return any(re.search(r"kshift[lr]w \$0xf,", line) for line in lines)


def page_tables(absent):
    """Three levels that map memory to itself, except for the pages in `absent`."""
    tables = np.zeros((3, 512), np.uint64)
    tables[:2, 0] = PAGE_TABLES + 0x1003, PAGE_TABLES + 0x2003
    for page in set(range(MEMORY // PAGE)) - {address // PAGE for address in absent}:
        tables[2, page] = page * PAGE + 0x83
    return tables.tobytes()


def job(entry, arrays, ends):
    """A Job of bare_metal.c, with a DLTensor for each array."""
    memory = bytearray(SECTOR * (len(arrays) + 1))
    struct.pack_into("4q", memory, 0, 0, 0, entry, len(arrays))
    for number, (array, end) in enumerate(zip(arrays, ends, strict=True)):
        tensor, dtype = SECTOR * (number + 1), tvm_ffi.dtype(array.dtype.name)
        struct.pack_into("2q", memory, 32 + 16 * number, BARE_TENSOR, JOB + tensor)
        head = end - array.nbytes, CPU, array.ndim, dtype.type_code, dtype.bits, 1
        tail = JOB + tensor + 48, 0, 0, *array.shape
        struct.pack_into(f"2qi2BH{len(tail)}q", memory, tensor, *head, *tail)
    return memory


def disk(pieces):
    """For pieces of memory by where they end."""
    image = bytearray()
    for end, content in pieces.items():
        size = round_up(len(content), SECTOR)
        image += struct.pack("2q", end - size, end).ljust(SECTOR) + content.rjust(size, b"\xff")
    return image.ljust(round_up(len(image) + SECTOR, CYLINDER), b"\0")


def run(library, arrays, folder):
    """The arrays after a call on them, and its instructions. Each array ends at an absent page."""
    ends = [*accumulate((round_up(a.nbytes, PAGE) + PAGE for a in arrays), initial=JOB)][1:]
    program, provided = compiled("bare_metal.c", PROGRAM, folder, HEAP=HEAP, JOB=JOB)
    places = {"PAGE_TABLES": PAGE_TABLES, "STACK": STACK, "START": provided["_start"]}
    boot, _ = compiled("bare_metal.S", 0x7C00, folder, **places)
    code = loaded(library, provided)
    call = job(LIBRARY + symbols("-D", library)["__tvm_ffi_run"], arrays, ends)
    pieces = {end: array.tobytes() for end, array in zip(ends, arrays, strict=True)}
    wanted = [(JOB, 16), *((end - len(content), len(content)) for end, content in pieces.items())]
    dumps = [f'writemem "{n}.out" {start:#x} {size}' for n, (start, size) in enumerate(wanted)]
    files = {
        "boot.img": boot.ljust(1440 * 1024, b"\0"),
        "pages.img": page_tables(ends),
        "program.img": program,
        "disk.img": disk({LIBRARY + len(code): code, JOB + len(call): call, **pieces}),
        "settings": SETTINGS.encode(),
        "commands": "\n".join(["continue", *dumps, "quit\n"]).encode(),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / "0.out").unlink(missing_ok=True)
    log = subprocess.run(
        ["bochs", "-q", "-f", "settings", "-rc", "commands"],
        cwd=folder,
        env=os.environ | {"TERM": "xterm"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=300,
    ).stderr
    assert (folder / "0.out").exists(), log[-4000:].decode()
    finished, instructions = np.fromfile(folder / "0.out", np.int64)
    assert finished, log[-4000:].decode()
    after = (np.fromfile(folder / f"{n}.out", a.dtype) for n, a in enumerate(arrays, 1))
    return [new.reshape(old.shape) for new, old in zip(after, arrays, strict=True)], instructions
