"""A running task: capture, spool, load, apply and mend."""
