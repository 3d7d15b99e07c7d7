# What cross-builds for aarch64 on x86-64, and runs the result. CUDA 13 is the first with one runtime for servers and Jetsons.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_impl_linux-aarch64=14
  - sysroot_linux-aarch64=2.28
  - qemu-execve-aarch64
  - cuda-version=13.0
  - cuda-nvcc-impl
  - cuda-cccl
  - cuda-cuobjdump
