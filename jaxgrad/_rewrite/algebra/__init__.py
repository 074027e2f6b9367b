"""Finds a layer by what it computes, where it has too many spellings to list.

A norm's variance may be written in three ways, its gradient in a dozen, and attention's axes in any
order. As polynomials over named axes they are all the same.

axes.py        names axes, and follows them through reshapes, transposes and broadcasts
polynomial.py  adds, multiplies and sums, with one form for equal values
region.py      works out the polynomial of each node that follows from a few given ones
"""
