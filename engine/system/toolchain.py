"""What the GPU kernels need of a machine. Each `lacks_` function returns what is lacking and the way out, or None."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

from engine.records.errors import StartupError

ADA = (8, 9)  # the first with FP8
AMPERE = (8, 0)


def lacks_triton() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed: install a CUDA build of torch"


def find_compiler() -> str | None:
    """As Triton does."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def lacks_compiler() -> str | None:
    return None if find_compiler() else "there is no C compiler: install gcc, or point CC at one"


def python_header() -> Path:
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's own has no headers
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
    # The extra installs it beside `warmloop`, in an environment that need not be activated.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if found := shutil.which(os.path.expanduser(executable), path=search_path):
        return found
    raise StartupError(
        f"there is no vLLM executable {executable!r}; run pip install '.[vllm]' in warmloop's folder, "
        "or point --vllm-executable at one in another environment"
    )
