"""The values that slots and logs hold.

A slot has one type for life (`value_types`). A value is converted to it or refused (`conversion`), and placed like it
on the mesh (`placement`). A container that is handed out is watched for `edits`. `tables` prints the types.
"""
