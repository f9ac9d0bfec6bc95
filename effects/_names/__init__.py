"""The names of slots and logs: `scopes` prefix them, `patterns` select among them, and `nearest` corrects typos."""
