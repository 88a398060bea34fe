"""Building the null CUDA driver, and reading its counters."""

import ctypes
import importlib.util
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from lib.errors import require

LIBRARY = "libcuda.so.1"


def missing_requirement() -> str | None:
    if not shutil.which("cc") or not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "a C compiler and Python's headers"
    if not (torch.version.cuda or "").startswith("13.") or not importlib.util.find_spec("triton"):
        return "the CUDA 13 build of torch, which is pip's default on Linux"
    return None


def build(folder: Path) -> dict[str, str]:
    """Returns the environment variables that put the driver in place of the real one."""
    require(not missing_requirement(), f"the dry run needs {missing_requirement()}")
    import triton

    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    source = Path(__file__).with_name("null_cuda.c")
    options = ["-O1", "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{LIBRARY}", "-ldl"]
    command = ["cc", str(source), "-o", str(folder / LIBRARY), *options]
    done = subprocess.run(command, capture_output=True, text=True)
    require(done.returncode == 0, f"{source} did not compile:\n{done.stderr[-2000:]}")
    return {"LD_PRELOAD": str(folder / LIBRARY), "TRITON_LIBCUDA_PATH": str(folder)}


def counter(name: str) -> ctypes.c_long:
    """One of launches, host_syncs and collectives, in a process that has the driver preloaded."""
    return ctypes.c_long.in_dll(ctypes.CDLL(LIBRARY), name)
