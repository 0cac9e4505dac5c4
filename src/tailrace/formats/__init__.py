"""Conversions between canonical text and other representations of values."""
