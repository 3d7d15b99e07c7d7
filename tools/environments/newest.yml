# The newest PyTorch, on a recent Python, for `./dev test-with newest`.
# PyTorch comes through pip, since conda-forge's is some releases behind. That build also runs with no GPU.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - torch
      - numpy
      - pytest
      - pytest-xdist
      - scikit-image
      - matplotlib
