"""The lever that keeps optimizer state off the device."""
