"""Batches and preloading."""
