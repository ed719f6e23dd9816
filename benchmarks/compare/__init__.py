"""Paired timing of two builds of fastlstm, each in its own worker process."""
