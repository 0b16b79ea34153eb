"""Links generated code with a launcher, into a library that loads on other machines too.

It is linked against stand-ins that define only the symbols below, without versions. So any other
undefined symbol fails the link, and nothing ties the result to this machine's glibc or OpenMP.
"""

import functools
from collections.abc import Mapping
from pathlib import Path

from tbekit.build import toolchain
from tbekit.errors import TbeError
from tbekit.runtime.threads import OPENMP_LIBRARY

_SOURCES = Path(__file__).parent
# Everything but the entry functions stays private, so that loaded kernels cannot collide.
_EXPORTS = b"{ global: __tvm_ffi_*; local: *; };"
# glibc 2.25 has all of its own. The caller loads tvm-ffi, so that needs no entry of its own.
IMPORTS = {
    "libc.so.6": (
        "aligned_alloc calloc free memcpy memmove memset snprintf strcspn pthread_mutex_lock "
        "pthread_mutex_unlock __register_atfork __tls_get_addr "
        "TVMFFIEnvGetStream TVMFFIErrorSetRaisedFromCStr"
    ),
    "libm.so.6": "fegetmode fesetmode",
    "libdl.so.2": "dlclose dlopen dlsym",
    OPENMP_LIBRARY: (
        "GOMP_parallel omp_get_max_threads omp_get_num_threads omp_get_thread_num omp_get_wtime"
    ),
}
_COMPILE = ("-c", "-O2", "-fPIC", "-fno-stack-protector")
_LINK = "--as-needed,--version-script=exports,-zdefs,-znoexecstack,-znow"
# Packed relocations, which some linkers write by default, need glibc 2.36.
_NO_PACKING = "nopack-relative-relocs"

Compiler = tuple[str, ...]


@functools.cache
def _stand_in(compiler: Compiler, library: str) -> bytes:
    text = "".join(
        f".globl {s}\n.type {s}, %function\n{s}: nop\n" for s in IMPORTS[library].split()
    )
    command = [*compiler, "-shared", "-nostdlib", f"-Wl,-soname,{library}", "stand_in.s"]
    return toolchain.run(command, {"stand_in.s": text.encode()}, "stand_in.so")


@functools.cache
def _without_packing(compiler: Compiler) -> tuple[str, ...]:
    """The flags for that. A linker that does not know the option, such as gold, never packs."""
    flag = f"-Wl,-z,{_NO_PACKING}"
    try:
        toolchain.run([*compiler, "-shared", "-nostdlib", flag, "none.s"], {"none.s": b""}, "none")
    except TbeError as error:
        if _NO_PACKING not in str(error):
            raise
        return ()
    return (flag,)


@functools.cache
def _launcher(compiler: Compiler, source: str, flags: tuple[str, ...]) -> bytes:
    files = {name: (_SOURCES / name).read_bytes() for name in (source, "launcher.h")}
    return toolchain.run([*compiler, *_COMPILE, *flags, source], files, "launcher.o")


def link(
    compiler: Compiler, launcher: str, flags: tuple[str, ...], files: Mapping[str, bytes]
) -> bytes:
    """A shared library of a launcher and the object (.o) and assembly (.s) files in `files`."""
    files = {**files, "launcher.o": _launcher(compiler, launcher, flags), "exports": _EXPORTS}
    inputs = [name for name in files if name.endswith((".o", ".s"))]
    # Not under their own names, which a compiler run with "." on its library path would load.
    stand_ins = {f"stand_in_{library}": _stand_in(compiler, library) for library in IMPORTS}
    options = [
        "-shared",
        "-s",
        "-nodefaultlibs",
        f"-Wl,{_LINK}",
        *_without_packing(compiler),
        *flags,
    ]
    command = [*compiler, *options, *inputs, *stand_ins, "-lgcc"]
    return toolchain.run(command, files | stand_ins, "kernel.so")
