"""Extends `python -m fastlstm.torch` to the child processes of a program."""
