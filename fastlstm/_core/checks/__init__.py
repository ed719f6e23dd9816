"""Argument validation. Each function converts an argument, or raises an error with a hint."""
