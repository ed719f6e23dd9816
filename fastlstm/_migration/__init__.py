"""Upgrades the files and pickles of earlier releases. Unlike `_core`, it may import any package."""
