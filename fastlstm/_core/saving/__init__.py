"""The formats of files and pickles."""
