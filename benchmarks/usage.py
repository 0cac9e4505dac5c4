"""Wall time, CPU and peak memory of a command, start-up included."""

import resource
import time
from contextlib import suppress

import psutil

from tests.harness.background import repeating


def measure(task, *arguments, status=0):
    """Runs a command on the task to its end. Memory is sampled, as `ru_maxrss` would include this process's own."""
    cpu, started, memory = _cpu_of_children(), time.perf_counter(), [0]
    command = task.spawn(*arguments)
    process = psutil.Process(command.process.pid)

    def sample():
        with suppress(psutil.NoSuchProcess):
            memory.append(process.memory_info().rss)

    with repeating(sample, 0.02):
        command.process.wait()
        seconds = time.perf_counter() - started
    command.wait().expect(status)
    return {"seconds": seconds, "CPU_seconds": _cpu_of_children() - cpu, "peak_MB": round(max(memory) / 1e6)}


def measure_catch_up(task):
    return measure(task, "run", "--until-caught-up")


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
