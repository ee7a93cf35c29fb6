"""The lever that computes cross-entropy by rows."""
