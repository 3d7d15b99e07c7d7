# CMake's toolchain file for `./dev aarch64`, which sets the compilers and the emulator in the environment.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CROSSCOMPILING_EMULATOR $ENV{FATOPS_EMULATOR})
# The sysroot in which qemu looks for a test program's libraries has no C++ runtime.
set(CMAKE_EXE_LINKER_FLAGS_INIT "-static-libstdc++ -static-libgcc")
