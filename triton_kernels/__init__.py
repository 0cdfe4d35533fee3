"""Framework-agnostic Triton kernels with their launch plans, installed as `jaxlin.kernels`.

These modules import only Triton and, relatively, each other. recurrences.py, plans.py and arrays.py need not even that.
passes.py is the way in, and docs/algorithm.md derives the formulas.
"""
