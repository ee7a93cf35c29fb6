"""The limit, the usage by category, and every message about them."""
