"""One-call training."""
