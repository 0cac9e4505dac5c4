"""How far behind a task is in each journal, and how long its receivers are likely to last."""

from contextlib import suppress

from tailrace.model.errors import Gap, Problem
from tailrace.model.position import Position
from tailrace.model.source import LogHealth
from tailrace.sources.ibmi.catalog import Name
from tailrace.sources.ibmi.clock import Clock
from tailrace.sources.ibmi.journal import Journal, Point
from tailrace.sources.ibmi.positions import points_of
from tailrace.sources.ibmi.session import Session


def journal_health(session: Session, clock: Clock, captured: Position) -> LogHealth:
    facts = {}
    margins = []
    obstacle = None
    now = clock.now(session)
    points: dict[Name, Point] = {}
    with suppress(Gap):
        points = points_of(captured)[1]
    for name, point in points.items():
        kept = Journal(session, name).kept()
        facts[f"{name}: reading"] = f"{point.receiver}, after entry {point.sequence}"
        facts[f"{name}: attached"] = f"{kept[-1].name}, at entry {kept[-1].last}"
        names = [(receiver.name, receiver.attached_at) for receiver in kept]
        if (point.receiver, point.attached_at) not in names:
            margins.append(0.0)
            fix = "Restore it, or run `tailrace reload TASK --all`."
            obstacle = Problem(f"The receiver {point.receiver}, or a later one, is gone.", fix)
            continue
        place = names.index((point.receiver, point.attached_at))
        entries = sum(receiver.last - receiver.first + 1 for receiver in kept[place:])
        unread = entries - (point.sequence - kept[place].first + 1)
        facts[f"{name}: behind"] = f"receivers: {len(kept) - 1 - place}, entries: {max(unread, 0):,}"
        facts[f"{name}: retention"] = f"from {kept[0].attached_at:%Y-%m-%d %H:%M}, older receivers: {place}"
        if kept[0].previous:  # Receivers do get deleted, presumably once they are as old as the oldest.
            margins.append(max(((point.clock if unread > 0 else now) - kept[0].attached_at).total_seconds(), 0))
    if len(points) > 1 and clock.repeats(now):
        obstacle = obstacle or Problem("Several journals cannot be put in order during the hour that repeats.", "Wait.")
    return LogHealth(headroom_seconds=min(margins, default=None), obstacle=obstacle, facts=facts)
