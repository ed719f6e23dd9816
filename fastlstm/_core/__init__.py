"""The base of all interfaces: configuration, NumPy layers, validation and serialization."""
