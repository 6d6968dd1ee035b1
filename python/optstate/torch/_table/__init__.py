"""Key-value embedding tables."""
