"""The lever that steps an optimizer on a few parameters at a time."""
