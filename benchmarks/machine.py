"""What the benchmarks share."""

import os
import platform
from pathlib import Path

import torch as th

RESULTS = Path(__file__).parent / "results"


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())
    gpu = th.cuda.get_device_name() if th.cuda.is_available() else "no GPU"
    return f"{cpu}, {os.cpu_count()} cores, {th.backends.cpu.get_cpu_capability()}, {gpu}, torch {th.__version__}"
