# The oldest Python and PyTorch that fatops serves, for `./dev test-with oldest`.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.7
  - pytorch-cpu=1.12
  - numpy
  - pip
  - pytest
  - pytest-xdist
  - scikit-image
  - matplotlib-base
