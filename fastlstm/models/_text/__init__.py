"""The tagger and the language model."""
