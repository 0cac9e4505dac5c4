"""What a source and a target of the same database share: connecting, errors and type names."""
