"""Quality and training speed of the models on real data: `python -m benchmarks epochs`."""
