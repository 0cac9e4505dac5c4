"""What turns source rows into target rows."""
