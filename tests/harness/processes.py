"""Programs that run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Importing PyTorch takes seconds, and tvm-ffi does so wherever it can.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


def python(program, *arguments, cwd=None, **variables):
    """What a program prints. It must end with status 0."""
    done = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def shared_library(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-w", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", path]
    subprocess.run([*command, *flags], input=source, text=True, check=True)
    return path
