"""Importing Keras layers and models, from files and from memory."""
