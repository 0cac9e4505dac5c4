"""Works out which column each cell of a logged change belongs to. Where it could be either of two, it is neither."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tailrace.model.batch import Batch
from tailrace.model.stretch import LoggedColumn, Sighting, Stretch

_Options = list[set[str]]
"""For each column of a batch, this has the places that it may belong to."""


@dataclass(frozen=True)
class Placement:
    places: dict[str, str]
    """This maps each logged name whose column is certain to its place."""
    added: dict[str, str | None]
    """The table did not have these columns yet."""
    is_likeness: bool = False
    """Other columns would have been logged just so, had they had these names for a while."""


def place(batch: Batch, stretch: Stretch) -> Placement | None:
    """Returns None if the stretch knows no such layout."""
    lineups = _lineups_like(batch, stretch)
    options = _by_ends(batch, stretch) or _by_lineups(batch, lineups)
    if not options:
        return None
    is_likeness = False
    for lineup in lineups:
        others = _others(batch, lineup, options)
        is_possible = all(_had_type(batch, name, column) for name, column, _ in others)
        # A column that came and went may have had any name.
        is_as_likely = is_possible and all(column is None or _is_called(column, name) for name, column, _ in others)
        is_likeness |= bool(others) and is_possible
        for _, column, found in others:
            # A run of renames can make any lineup look like this one, so a protected value needs more than a likeness.
            if is_as_likely or (column and column.withheld):
                found.update(_places_of(column))
    return replace(_placement(batch, stretch, options), is_likeness=is_likeness)


def _others(
    batch: Batch, lineup: Sequence[LoggedColumn | None], options: _Options
) -> list[tuple[str, LoggedColumn | None, set[str]]]:
    """Returns each logged name for which the lineup has another column than the options, with both."""
    cells = zip(batch.layout, lineup, options, strict=True)
    return [(name, column, found) for name, column, found in cells if not found & _places_of(column)]


def _had_type(batch: Batch, name: str, column: LoggedColumn | None) -> bool:
    return column is None or any(sighting.logged_type == _logged_type(batch, name) for sighting in column.sightings)


def guess(batch: Batch, stretch: Stretch, key: Collection[str]) -> Placement:
    """Goes by names alone. If a protected column may be under another name, it places nothing but the key."""
    options = []
    for name in batch.layout:
        namesakes = [column for column in stretch.columns if _is_called(column, name)]
        options.append({found for column in namesakes for found in _by_type(batch, name, column)})
    earlier = [column for column in stretch.columns if column.before] or stretch.columns
    for index, column in enumerate(earlier):
        if column.withheld and not any(_is_called(column, name) for name in batch.layout[index : index + 1]):
            options = [found if found <= set(key) else found | {""} for found in options]
    return _placement(batch, stretch, options)


def _placement(batch: Batch, stretch: Stretch, options: _Options) -> Placement:
    places = {}
    for name, found in zip(batch.layout, options, strict=True):
        if len(found) == 1 and "" not in found:
            places[name] = next(iter(found))
    possible = set().union(*options)
    return Placement(places, {name: value for name, value in stretch.added.items() if name not in possible})


def _by_ends(batch: Batch, stretch: Stretch) -> _Options:
    """Tries the layouts at the two ends of the stretch. A name that was used again can make them look alike."""
    before = _by_name([column.before for column in stretch.columns])
    after = _by_name([column.after for column in stretch.columns])
    if stretch.signatures is None:
        return [{after.get(name, "")} for name in batch.layout]
    alike = []
    for places, signature in zip((before, after), stretch.signatures, strict=True):
        if signature == batch.signature and set(batch.layout) <= places.keys():
            alike.append(places)
    return [{places[name] for places in alike} for name in batch.layout] if alike else []


def _by_name(sightings: Sequence[Sighting | None]) -> dict[str, str]:
    return {sighting.name: sighting.place for sighting in sightings if sighting}


def _lineups_like(batch: Batch, stretch: Stretch) -> list[list[LoggedColumn | None]]:
    """None stands for a column that came and went within the stretch."""
    by_id = {column.id: column for column in stretch.columns}
    found = []
    for ids in stretch.lineups:
        if len(ids) == len(batch.layout):
            lineup = [by_id.get(id_) for id_ in ids]
            pairs = zip(lineup, batch.layout, strict=True)
            if all(_is_called(column, name) for column, name in pairs if column and column.steady):
                found.append(lineup)
    return found


def _by_lineups(batch: Batch, lineups: Sequence[Sequence[LoggedColumn | None]]) -> _Options:
    """Of several lineups, those count in which the most columns have a name that they are known by."""
    if not lineups:
        return []
    scores = [sum(map(_is_called, lineup, batch.layout)) for lineup in lineups]
    best = [lineup for lineup, score in zip(lineups, scores, strict=True) if score == max(scores)]
    options: _Options = [set() for _ in batch.layout]
    for lineup in best:
        for found, name, column in zip(options, batch.layout, lineup, strict=True):
            found.update(_by_type(batch, name, column) if column else {""})
    return options


def _by_type(batch: Batch, name: str, column: LoggedColumn) -> set[str]:
    """A column that was retyped can have one place for its old values and another for its new ones."""
    logged = _logged_type(batch, name)
    if alike := {sighting.place for sighting in column.sightings if sighting.logged_type == logged}:
        return alike
    families = {sighting.logged_type.partition("/")[0] for sighting in column.sightings}
    if logged and not families & {"", logged.partition("/")[0]}:
        # It had a third type for a while, whose values may fit neither place.
        return _places_of(column) | {""}
    return _places_of(column)


def _logged_type(batch: Batch, name: str) -> str:
    return batch.relation.types.get(name, "") if batch.relation else ""


def _places_of(column: LoggedColumn | None) -> set[str]:
    return {sighting.place for sighting in column.sightings} if column else {""}


def _is_called(column: LoggedColumn | None, name: str) -> bool:
    return column is not None and any(sighting.name == name for sighting in column.sightings)
