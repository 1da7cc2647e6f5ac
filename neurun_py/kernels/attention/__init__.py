"""Attention: grouped heads are read where they lie, and what the mask hides is skipped.

rule      the step
heads     what the kernels share: the operands, the keys that each query sees, and the cache
token     one query a head, as each further token has
prompt    many queries
rounded   the same under `precision: int8`
rotary    the rotation of queries and keys
scatter   new rows for a cache of a fixed length
linear    linear attention, which has a state in place of a cache
"""
