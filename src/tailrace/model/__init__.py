"""What every layer shares: batches, schemas, positions, errors, the two contracts and the task file."""
