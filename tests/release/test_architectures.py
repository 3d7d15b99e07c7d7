"""The spellings of FATOPS_CUDA_ARCHS, and what a toolkit that lacks an architecture does with them."""

import pytest

CUDA_12_9 = "50;52;53;60;61;62;70;72;75;80;86;87;89;90;100;101;103;120;121"
CUDA_13_0 = "75;80;86;87;88;89;90;100;103;110;120;121"
NEWER_IMAGES = "75-real 80-real 86-real 89-real 90a-real 100-real 120-real 80-virtual 120-virtual"


@pytest.fixture
def resolve(cmake_result, put_program):
    """Returns the images, or None after an error, and all that CMake printed, on one line."""

    def run(request, known=CUDA_12_9, gpus=""):
        put_program("bin/nvidia-smi", f"printf '{gpus}'")
        images, printed = cmake_result("Architectures", f'fatops_resolve_images("{request}" "{known}" result)')
        return images and images.replace(";", " "), printed

    return run


@pytest.mark.parametrize(
    ("request_", "images"),
    [
        ("all", f"50-real 52-real 60-real 61-real 70-real {NEWER_IMAGES}"),
        ("86", "86-real 86-virtual"),
        ("90a-real;50-virtual", "90a-real 50-virtual"),
        ("100f-real", "100f-real"),
        ("8.6", "86-real"),
        ("7.5 9.0a 12.0+PTX", "75-real 90a-real 120-real 120-virtual"),
        ("sm_90a,compute_80", "90a-real 80-virtual"),
        ("Ampere", "80-real 86-real 86-virtual"),
        ("8.0;80-real;sm_80", "80-real"),
    ],
)
def test_spellings(resolve, request_, images):
    assert resolve(request_) == (images, "")


def test_native_takes_each_kind_of_gpu_once(resolve):
    assert resolve("native", gpus=r"9.0\n8.6\n9.0\n") == ("90a-real 86-real", "")


def test_all_on_arm_is_the_gpus_that_come_with_an_arm_processor(cmake_result, root):
    code = (
        f'set(CMAKE_SYSTEM_PROCESSOR aarch64)\ninclude("{root}/cmake/Architectures.cmake")\n'
        f'fatops_resolve_images(all "{CUDA_13_0}" result)'
    )
    assert cmake_result("Architectures", code) == ("87-real;90a-real;100-real;110-real;120-real;120-virtual", "")


def test_all_builds_what_the_toolkit_can_and_says_what_it_left_out(resolve):
    images, printed = resolve("all", CUDA_13_0)
    assert images == NEWER_IMAGES
    for arch in (50, 52, 60, 61, 70):
        assert f"leaving out {arch}-real" in printed


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("6.1", "asks for 61-real, but this nvcc builds only: 75 80"),
        ("50-virtual", "CUDA 12.9 builds"),
        ("3.5", "must name sm_50 or later, got 35-real"),
        ("86;fast", "got 'fast'"),
        ("86-imaginary", "got '86-imaginary'"),
        ("native", "needs a GPU"),
    ],
)
def test_errors_say_what_was_wrong(resolve, request_, message):
    images, printed = resolve(request_, CUDA_13_0)
    assert images is None
    assert message in printed
