"""Whole programs of other frameworks, with and without fastlstm."""
