"""Aligns the rows of a series to a regular time grid, and extrapolates that grid."""
