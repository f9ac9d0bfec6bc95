"""Jaxpr machinery that knows no particular effect. docs/internals.md is the guided tour."""
