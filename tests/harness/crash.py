"""Does violence to a task under constant writes, while a reader audits the target."""

import os
import random
import shutil
import signal
import time
from contextlib import ExitStack

from tests.harness.background import repeating
from tests.harness.bank import Auditor
from tests.harness.compare import assert_equal

SEED = int(os.environ.get("TAILRACE_TEST_SEED", "1"))
LOAD_FAILPOINTS = ["load.snapshot", "load.rows", "load.finished"]
CYCLE_FAILPOINTS = ["cycle.written", "cycle.committed"]
CAPTURE_FAILPOINTS = ["capture.spooled", "capture.release"]


class CrashDrill:
    """Writes and audits while it is entered. On leaving, it catches the task up and asserts equal tables.

    The seed fixes the writes and the faults; how they interleave is still up to the scheduler.
    """

    def __init__(self, task, bank, target, seed=SEED):
        self.task = task
        self.bank = bank
        self.target = target
        self.auditor = Auditor(target)
        self.chance = random.Random(seed)
        self._background = ExitStack()
        print(f"TAILRACE_TEST_SEED={seed}")

    def __enter__(self):
        self._background.enter_context(self.bank.writing())
        self._check_audit = self._background.enter_context(repeating(self.auditor.audit, 0.15))
        return self

    def __exit__(self, failure, *_):
        self._background.close()
        if failure is None:
            self.task.catch_up()
            self.auditor.audit()
            assert self.auditor.steps == self.bank.steps() > 0
            assert_equal(self.bank.source, self.target)

    def expect_progress(self, *commands):
        """Waits until a reader has seen a transaction that begins after this call, by the work of any command."""
        goal = self.bank.steps() + 1
        deadline = time.monotonic() + 90
        while self.auditor.steps < goal:
            self._check_audit()
            if time.monotonic() > deadline or not any(command.alive for command in commands):
                logs = "\n".join(f"Exit status {command.process.returncode}:\n{command.log}" for command in commands)
                raise AssertionError(f"The target is stuck at step {self.auditor.steps}, short of {goal}.\n{logs}")
            time.sleep(0.05)

    def start_streaming(self):
        running = self.task.start()
        self.expect_progress(running)
        return running

    def kill_at(self, failpoint, nth=1):
        result = self.task.start(env={"TAILRACE_FAILPOINT": f"{failpoint}:{nth}"}).wait(90)
        assert result.status == -signal.SIGKILL, f"{failpoint}:{nth} did not fire:\n{result.output}"
        self._check_audit()

    def kill_at_every_failpoint(self):
        """For a task that has not run yet: the load's failpoints fire only while a table is still to be loaded."""
        for failpoint in LOAD_FAILPOINTS + CYCLE_FAILPOINTS:
            self.kill_at(failpoint)
        self.start_streaming().kill()
        streaming = CAPTURE_FAILPOINTS + CYCLE_FAILPOINTS
        for failpoint in self.chance.sample(streaming, len(streaming)):
            self.kill_at(failpoint, self.chance.randint(1, 3))

    def kill_at_random(self, times):
        """Half of the kills land during start-up and recovery, and half while streaming."""
        for attempt in range(times):
            running = self.start_streaming() if attempt % 2 else self.task.start()
            time.sleep(self.chance.uniform(0, 0.5) if attempt % 2 else self.chance.uniform(0.5, 2.5))
            running.assert_alive()
            running.kill()

    def delete_local_state(self):
        self.start_streaming().kill()
        shutil.rmtree(self.task.home)

    def crash_source(self, running):
        self._bounce(self.bank.source.server)
        self.expect_progress(running)

    def crash_target(self, running):
        with self.auditor.target_crashing():
            self._bounce(self.target.server)
        self.expect_progress(running)

    def _bounce(self, server):
        server.crash()
        time.sleep(self.chance.uniform(0, 1))
        server.start()
