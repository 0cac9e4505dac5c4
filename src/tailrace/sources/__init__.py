"""One package per source, found by URL scheme through the `tailrace.sources` entry points."""
