"""Wall time, CPU and peak memory of a command, start-up included."""

import resource
import time
from contextlib import suppress

import psutil

from tests.harness.background import repeating


def measure(task, *arguments, status=0):
    """Runs a command on the task to its end."""
    cpu = _cpu_of_children()
    command, usage = _watch(task, arguments, lambda command: command.process.wait())
    command.wait().expect(status)
    return usage | {"CPU_seconds": _cpu_of_children() - cpu}


def measure_until(task, wait):
    """Runs the task until `wait` returns, and stops it after that."""
    cpu = _cpu_of_children()
    command, usage = _watch(task, ["run"], lambda _: wait())
    command.stop()
    return usage | {"CPU_seconds": _cpu_of_children() - cpu}


def _watch(task, arguments, wait):
    """Memory is sampled, as `ru_maxrss` would include this process's own."""
    memory = [0]
    started = time.perf_counter()
    command = task.spawn(*arguments)
    process = psutil.Process(command.process.pid)

    def sample():
        with suppress(psutil.NoSuchProcess):
            memory.append(process.memory_info().rss)

    with repeating(sample, 0.02):
        wait(command)
        seconds = time.perf_counter() - started
    return command, {"seconds": seconds, "peak_MB": round(max(memory) / 1e6)}


def measure_catch_up(task):
    return measure(task, "run", "--until-caught-up")


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
