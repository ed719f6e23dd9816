"""Reads, cleans and scales tables of measurements."""
