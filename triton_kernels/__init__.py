"""Framework-agnostic Triton kernels, installed as `jaxlin.kernels`.

These modules import only Triton and, relatively, each other. docs/algorithm.md derives their formulas.
"""
