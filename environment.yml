# The environment that ./dev makes. CUDA 12.9 is the newest toolkit that spans sm_50 to sm_120.
name: fatops
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  # Building
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-cccl
  - cuda-cuobjdump
  - gxx_linux-64=13
  - sysroot_linux-64=2.17
  - cmake
  - ninja
  - ccache
  - pybind11
  - dlpack
  - onnxruntime-cpp=1.24.2=*cpu
  - setuptools
  - python-build
  - wheel
  - pip
  # Running, testing and benchmarking
  - numpy
  - pytorch-cpu=2.10
  - scikit-image
  - matplotlib-base
  - pytest
  - pytest-xdist
  - transformers=5
  - onnx=1.21
  - onnx-ir=0.1.12
  - onnxruntime=1.24.2=*cpu
  - onnxscript=0.5.6
  - gtest
  - benchmark
  - nlohmann_json
  - auditwheel
  - pkg-config
  # Linting; clang needs cuRAND's headers to parse CUDA
  - clang-format=22
  - clang-tools=22
  - clangxx=22
  - libcurand-dev
  - ruff
  - mypy
  - shellcheck
  - actionlint
  # The documentation's site
  - mkdocs=1.6
  - mkdocs-material
  - mkdocstrings-python
  - doxygen
