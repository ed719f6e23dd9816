"""What all models share: settings, batches, the training loop and serialization."""
