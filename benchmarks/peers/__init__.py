"""Which libraries give the right answer under JAX's own transformations, with no state threaded by hand."""
