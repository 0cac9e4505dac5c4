"""Says who holds the lock that a target's writes wait for."""

from tailrace.model.errors import Problem


def lock_problem(holder: str, state: str | None, seconds: float | None, query: str | None, ending: str) -> Problem:
    """The server may keep all but `holder` from us. `ending` is the statement that would end the holder."""
    message = f"Writes wait for a lock on the target that {holder} holds."
    if seconds is not None:
        message += f" Its transaction has been open for {seconds:,.0f} s" + (f", and is {state}." if state else ".")
    if query:
        message += f" Its last query: {' '.join(query.split())[:200]}"
    return Problem(message, "Have it commit, or end it:", (ending,))
