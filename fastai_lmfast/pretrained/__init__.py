"""Pretrained transformers: loading, adapters and classification heads."""
