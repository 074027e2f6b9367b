"""Rewrites a traced program to use jaxgrad's ops. Data goes one way through these files:

inline.py     flattens nested `jit`s
hoist.py      moves matrix products out of loops
sink.py       moves constants back into loops
canonical.py  gives the normal form
pattern.py    traces each pattern's JAX code, and its VJP
match.py      finds those in the program, or says why not
algebra/      finds norms and attention by what they compute
candidate.py  traces what could stand in their place
find.py       does both for each pattern, and then fuses candidates
select.py     takes those that pay
emit.py       turns them into equations
program.py    runs these steps at every level of control flow
"""
