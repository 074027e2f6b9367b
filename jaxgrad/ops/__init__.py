"""The ops: a file for a small one, and a folder for a family.

Each has one order: public function, XLA version, kernel call, when the kernel wins, derivatives.
`primitive.py` gives them the rules that they share.
"""
