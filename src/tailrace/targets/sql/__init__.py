"""The staged merge that every SQL target shares. An engine adds a `Dialect` and its `Session`."""
