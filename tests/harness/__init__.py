"""Drives Tailrace through its command line and judges the result without using any of its code."""
