"""The nn.Module classes, and the functions that convert the modules of an existing model."""
