"""What the benchmarks share."""

import os
import platform
import subprocess
from pathlib import Path

import torch as th

RESULTS = Path(__file__).parent / "results"


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())
    gpu = th.cuda.get_device_name() if th.cuda.is_available() else "no GPU"
    kind = th.backends.cpu.get_cpu_capability() + (
        " with bfloat16" if any("avx512_bf16" in line for line in lines) else ""
    )
    return f"{cpu}, {os.cpu_count()} cores, {kind}, {gpu}, torch {th.__version__}"


def describe_commit() -> str:
    """It is marked as dirty if anything but the results has changed."""
    commit = subprocess.check_output(["git", "describe", "--always"], cwd=RESULTS, text=True).strip()
    changed = subprocess.call(["git", "diff", "--quiet", "HEAD", "--", ":/", ":(exclude)."], cwd=RESULTS)
    return commit + "-dirty" * bool(changed)
