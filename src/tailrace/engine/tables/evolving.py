"""Has the target carry out the evolutions that its tables' states have stored, and reports each outcome to them."""

from dataclasses import replace

from tailrace.engine.tables.table_states import TableStates
from tailrace.model.destination import Evolution
from tailrace.model.errors import Locked, TableError
from tailrace.model.failpoints import failpoint


def finish_evolutions(states: TableStates, may_wait: bool = True) -> None:
    """Unless `may_wait`, a table that is locked on the target holds up all the others."""
    pending = {
        name: state.evolution for name, state in states.tables.items() if state.evolution and name not in states.locked
    }
    if pending and states.checkpoints.dirty:
        # An evolution is committed before it is carried out, so that after a crash exactly the same one is finished.
        states.checkpoints.save()
    for name, evolution in pending.items():
        try:
            _evolve(states, name, evolution)
        except Locked:
            # Two-way tables share one stream of messages, so none of them can stand behind the others.
            if states.policy.applications_write or not may_wait:
                raise
            states.wait_for_lock(name)
        except TableError as error:
            states.abandon_evolution(name, error)
        else:
            failpoint("evolve.altered")
            states.note_evolution(name, None)


def retry_locked(states: TableStates) -> bool:
    """Returns whether any table got its lock.

    It stops at the first table that is still locked, so that many of them cost the others no more than one.
    """
    before = len(states.locked)
    while states.locked:
        name = states.locked[0]
        states.end_wait_for_lock(name)
        finish_evolutions(states)
        if name in states.locked:
            break
    return len(states.locked) < before


def change_key(states: TableStates, name: str) -> None:
    """Gives a table its new key. It must have had every change that was logged under the old one."""
    states.take_new_key(name)
    finish_evolutions(states)


def change_due_keys(states: TableStates) -> None:
    for name in states.due_for_new_key():
        change_key(states, name)


def _evolve(states: TableStates, name: str, evolution: Evolution) -> None:
    target = states.checkpoints.target
    if evolution.first:
        target.evolve(evolution.first)
        # The first step must not be repeated once the second may have begun.
        evolution = replace(evolution, first=None)
        states.note_evolution(name, evolution)
        states.checkpoints.save()
    target.evolve(evolution)
