"""TVM's code generators, run so that they neither compile for the driver nor end the process."""

import os
import re
import resource
from contextvars import ContextVar
from typing import Any

import tvm
import tvm_ffi

from tbekit.errors import TbeError

Functions = dict[str, Any]

_CUDA_FACTORY = "ffi.Module.create.cuda"
_wants_text: ContextVar[bool] = ContextVar("tbekit_wants_cuda_text", default=False)


def _pass_cuda_text_through() -> None:
    """Beside a driver, TVM's generator hands its text to a factory that compiles it with NVRTC.

    Only our own calls are turned away from that factory: the user's builds reach it as before.
    """
    compiling = tvm_ffi.get_global_func(_CUDA_FACTORY, allow_missing=True)
    holding = tvm_ffi.get_global_func("runtime.CSourceModuleCreate")

    def factory(code: bytes, *rest: Any) -> Any:
        return holding(code.decode(), "cu", [], []) if _wants_text.get() else compiling(code, *rest)

    if compiling is not None:
        tvm_ffi.register_global_func(_CUDA_FACTORY, factory, override=True)


_pass_cuda_text_through()


def _generate(functions: Functions, target: dict[str, Any]) -> Any:
    """Run the code generator alone. TVM's simplifier would change what NaN and rounding do."""
    chosen = tvm.target.Target(target)
    module = tvm.IRModule({name: f.with_attr("target", chosen) for name, f in functions.items()})
    return tvm.get_global_func(f"target.build.{target['kind']}")(module, chosen)


def cuda_source(functions: Functions, arch: str) -> str:
    token = _wants_text.set(True)
    try:
        module = _generate(functions, {"kind": "cuda", "arch": arch})
    finally:
        _wants_text.reset(token)
    # TVM's preamble includes headers that nothing here uses, and that nvcc is slow to read.
    return "".join(str(module.inspect_source("cuda")).partition('extern "C"')[1:])


def llvm_object(functions: Functions, target: dict[str, Any]) -> tuple[str, bytes]:
    """The LLVM IR, and the object file."""
    module = _generate(functions, target)
    # The metadata holds addresses in this process, and would differ from build to build.
    source = re.sub(r"(?m)^!\d+ = .*\n", "", str(module.inspect_source("ll")))
    # LLVM ends the process if a write fails. So it writes to memory, and only what surely fits.
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and limit < 4096 + len(module.inspect_source("asm")):
        raise TbeError(f"files are limited to {limit} bytes, too few for a kernel; raise ulimit -f")
    with open(os.memfd_create("kernel.o"), "rb") as file:
        module.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return source, file.read()
