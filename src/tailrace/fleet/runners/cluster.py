"""Tasks on a Ray cluster. Ray places each task's actor, and starts it elsewhere when its node dies."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from tailrace.fleet.policy import Policy
from tailrace.fleet.runners.process import Edition, LocalProcess, Process, Sighting
from tailrace.fleet.runners.spawner import Spawner
from tailrace.model.errors import TailraceError, Transient

_ANSWER_SECONDS = 90


class TaskActor(LocalProcess):
    """A new one runs nothing until the server says what: its arguments would hold the task as it once was."""

    def __init__(self, name: str, grants: tuple[str, ...]) -> None:
        super().__init__(name, Spawner(Policy(grants)), tied=True, node=ray.util.get_node_ip_address())
        self._grants = grants

    def grants(self) -> tuple[str, ...]:
        return self._grants


@contextmanager
def connected(address: str, fleet: str, policy: Policy) -> Iterator[Callable[[str], Process]]:
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, namespace=f"tailrace-{fleet}", log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, RayError) as error:
        fix = "Start it with `ray start --head`, and run the server on one of its nodes."
        raise TailraceError(f"Cannot join the Ray cluster at {address}: {error}", fix) from error
    # Ray's own handler would end the server with a failure.
    signal.signal(signal.SIGTERM, on_termination)
    try:
        yield lambda name: RayProcess(name, policy)
    finally:
        ray.shutdown()


class RayProcess:
    """A stopped task has no actor, except while a command works on it."""

    def __init__(self, name: str, policy: Policy) -> None:
        self._name = name
        self._policy = policy
        self._lock = threading.Lock()
        self._calls = 0
        self._actor: Any = None
        self._inherited = True

    def _adopt(self) -> None:
        """The actor of an earlier server, unless that one allowed tasks other things."""
        try:
            actor = ray.get_actor(self._name)
        except ValueError:
            return
        if ray.get(actor.grants.remote(), timeout=_ANSWER_SECONDS) == self._policy.grants:
            self._actor = actor
        else:
            ray.kill(actor)

    def _call(self, method: str, *arguments: Any, timeout: float | None = _ANSWER_SECONDS, create: bool = True) -> Any:
        try:
            with self._lock:
                self._calls += 1
                if self._inherited:
                    self._adopt()
                    self._inherited = False
                if not self._actor and create:
                    options = {"name": self._name, "lifetime": "detached", "get_if_exists": True, "max_restarts": -1}
                    options |= {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_concurrency": 32}
                    self._actor = ray.remote(TaskActor).options(**options).remote(self._name, self._policy.grants)
                actor = self._actor
            return actor and ray.get(getattr(actor, method).remote(*arguments), timeout=timeout)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, TailraceError):
                raise error.cause from None
            # It may be gone for good, so it is looked up again.
            self._actor = None
            self._inherited = True
            raise Transient(f"Its Ray node does not answer ({type(error).__name__}).", "Ray will move it.") from error
        finally:
            with self._lock:
                self._calls -= 1

    def look(self) -> Sighting:
        seen: Sighting | None = self._call("look", create=False)
        return seen or Sighting(False, error="Its Ray actor is gone.", silent=True)

    def install(self, edition: Edition) -> None:
        self._call("install", edition)

    def start(self, launch: str) -> None:
        self._call("start", launch)

    def stop(self) -> None:
        self._call("stop", create=False)

    def perform(self, job: str, edition: Edition, arguments: dict[str, Any], timeout: float | None) -> Any:
        return self._call("perform", job, edition, arguments, timeout, timeout=timeout and timeout + _ANSWER_SECONDS)

    def log(self, limit: int) -> list[dict[str, str]]:
        return list(self._call("log", limit))

    def remove(self) -> None:
        self._call("remove")
        self.rest()

    def rest(self) -> None:
        with self._lock:
            if self._actor and not self._calls:
                ray.kill(self._actor)
                self._actor = None
