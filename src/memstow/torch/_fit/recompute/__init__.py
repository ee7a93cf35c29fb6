"""The lever that drops what autograd has saved, and runs its ops again when it is needed."""
