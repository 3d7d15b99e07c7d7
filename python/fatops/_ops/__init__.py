"""One file for each operator: its signature, its shape rule for symbolic sizes, and its derivatives.

`import fatops` imports them all, so that all are defined by the time PyTorch's back end registers them. None imports
PyTorch until it has been given a tensor.
"""
