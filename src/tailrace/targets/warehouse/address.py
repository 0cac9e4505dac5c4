"""A warehouse's URL."""

from collections.abc import Sequence
from urllib.parse import parse_qsl, unquote, urlsplit

from tailrace.model.errors import UsageError
from tailrace.model.names import suggest


class Address:
    def __init__(self, url: str, example: str, parts: range, options: Sequence[str] = ()) -> None:
        """`parts` is how many its path may have."""
        self._example = example
        try:
            split = urlsplit(url)
            self.port = split.port
        except ValueError:
            # Its message may quote part of the password.
            raise self.invalid("cannot be read") from None
        self.host = split.hostname or ""
        self.user, self.password = unquote(split.username or ""), unquote(split.password or "")
        self.path = [unquote(part) for part in split.path.split("/") if part]
        if not self.host or len(self.path) not in parts or split.fragment or "@" in split.path:
            raise self.invalid("is incomplete or has too many parts")
        self.options = dict(parse_qsl(split.query))
        for name in sorted(self.options.keys() - set(options)):
            known = f"The options are: {', '.join(options)}." if options else f"Write {example}."
            raise UsageError(f"The target's URL has an unknown option, {name}.", suggest(name, options) or known)

    def invalid(self, fault: str) -> UsageError:
        fix = f"Write {self._example}, with any secret as ${{NAME}} or %-encoded."
        return UsageError(f"The target's URL {fault}.", fix)

    def part(self, index: int) -> str | None:
        return self.path[index] if index < len(self.path) else None

    def require(self, option: str) -> str:
        if option not in self.options:
            raise self.invalid(f"has no {option}")
        return self.options[option]
