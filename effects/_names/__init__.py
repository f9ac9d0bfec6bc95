"""The names of slots and logs: `scopes` prefix them, and `patterns` select among them."""
