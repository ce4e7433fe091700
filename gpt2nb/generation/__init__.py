"""Turning a model into text: the cache, sampling, and scoring."""
