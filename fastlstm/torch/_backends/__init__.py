"""The implementations of a recurrent call. `_functional` selects one for each call."""
