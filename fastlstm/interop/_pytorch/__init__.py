"""Imports PyTorch modules, and state dicts from memory and from files."""
