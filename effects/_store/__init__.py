"""`Store`: state that persists between compiled steps.

The `store` is a mapping over `owned_arrays`. A step (`steps`) is traced to find the slots that it touches, and gets a
plan that passes only those. Running the plan donates the arrays that it writes, so they are updated in place.
"""
