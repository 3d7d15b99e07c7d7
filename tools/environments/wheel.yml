# What builds the wheel for one Python. conda-forge's own builds of these tools have left the old Pythons behind.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - PYTHON
  - libxcrypt  # Python.h includes crypt.h up to 3.8.
  - pip
  - pip:
      - setuptools>=61
      - wheel
      - build
      - pybind11>=2.13
      - numpy
