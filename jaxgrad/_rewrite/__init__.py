"""Rewrites a traced program to use jaxgrad's ops. Data goes one way through these files:

inline.py     flattens nested `jit`s
canonical.py  gives the normal form
pattern.py    traces each pattern's JAX code, and its VJP
match.py      finds those in the program, or says why not
candidate.py  traces what could stand in their place
find.py       does both for each pattern, and then fuses candidates
select.py     takes those that pay
emit.py       turns them into equations
program.py    runs these steps at every level of control flow
"""
