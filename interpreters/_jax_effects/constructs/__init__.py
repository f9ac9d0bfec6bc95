"""One rule for each construct that has a body.

Most are primitives whose bodies are jaxprs. `table` lists their rules, which `patches` calls when such a primitive is
bound with requests in a body. The others take Python functions, and have wrappers of their own: `shard_map`, `custom`,
`equinox_loops`, `closure_conversion` and `callbacks`. `scan_in_place` is a quicker pure form for the rule of `scan`.
"""
