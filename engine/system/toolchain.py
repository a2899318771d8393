"""Finds the programs that warmloop runs, and checks what the GPU kernels need of a machine.

Each `lacks_` function returns what is missing and how to get it, or None if nothing is.
"""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from engine.records.errors import StartupError

# These are compute capabilities. Ada is the first generation with FP8.
ADA = (8, 9)
AMPERE = (8, 0)


def lacks_triton() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed: install a CUDA build of torch"


def find_compiler() -> str | None:
    """Returns the C compiler that Triton would use, if there is one."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def lacks_compiler() -> str | None:
    return None if find_compiler() else "there is no C compiler: install gcc, or point CC at one"


def python_header() -> Path:
    # Debian's own scheme points at a folder without headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return Path(sysconfig.get_path("include", scheme), "Python.h")


def lacks_python_header() -> str | None:
    if python_header().is_file():
        return None
    return f"there is no {python_header()}: install Python's headers, as with `apt install python3-dev`"


def lacks_generation(capability: tuple[int, int]) -> str | None:
    if capability >= AMPERE:
        return None
    return (
        f"the GPU has compute capability {capability[0]}.{capability[1]}, with too little shared memory for the "
        "attention kernels: they need Ampere (8.0) or later"
    )


def why_no_kernels(capability: tuple[int, int]) -> str | None:
    return lacks_generation(capability) or lacks_triton() or lacks_compiler() or lacks_python_header()


def check_fp8(capability: tuple[int, int]) -> None:
    if capability < ADA:
        raise StartupError("FP8 needs an Ada GPU or a later one: leave out --quantize fp8 and --kv-cache-dtype fp8")


def find_vllm(executable: str) -> str:
    # `make vllm` puts it beside `warmloop`, in an environment that need not be activated.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if found := shutil.which(os.path.expanduser(executable), path=search_path):
        return found
    raise StartupError(
        f"there is no vLLM executable {executable!r}; run `make vllm` in warmloop's folder, "
        "or point --vllm-executable at one in another environment"
    )


def python_command() -> list[str]:
    """Returns the command that starts another Python process with this package.

    Without -P, a user's own `engine` folder in the working directory would be imported instead of ours.
    """
    in_source_tree = Path.cwd() == Path(__file__).parents[2]
    return [sys.executable] if in_source_tree else [sys.executable, "-P"]
