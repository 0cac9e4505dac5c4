"""One package per target, found by URL scheme through the `tailrace.targets` entry points."""
