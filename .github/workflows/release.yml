# Builds and tests the wheels, the sdist and the C++ packages. For a published release, it then uploads them to PyPI and
# attaches them. Started by hand, it only builds and tests. docs/releases.md has the set-up.
name: release

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

env:
  FATOPS_REPOSITORY_URL: ${{ github.server_url }}/${{ github.repository }}

jobs:
  build:
    strategy:
      matrix:
        include:
          - {machine: x86_64, dev: ./dev, checks: --install-with none}
          - {machine: aarch64, dev: ./dev aarch64, checks: ""}
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      FATOPS_CUDA_ARCHS: all
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Check that the tag names this version
        if: github.event_name == 'release'
        run: test "$GITHUB_REF_NAME" = "v$(grep --only-matching --perl-regexp 'project\(fatops VERSION \K\S+' CMakeLists.txt)"
      - uses: ./.github/actions/prepare
      - name: Build the core once, a wheel for each Python, and the C++ package
        run: ${{ matrix.dev }} release
      - name: Check them, and run each wheel in its Python
        run: ${{ matrix.dev }} run python -m pytest tests/release ${{ matrix.checks }}
      - name: Run the C++ tests under qemu
        if: matrix.machine == 'aarch64'
        run: ./dev aarch64 test
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.machine }}
          path: dist/
          if-no-files-found: error

  # Each has a runner to itself, since a CUDA build of PyTorch takes about half of its disk.
  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - {machine: x86_64, runner: ubuntu-24.04, environment: oldest}
          - {machine: x86_64, runner: ubuntu-24.04, environment: newest}
          - {machine: aarch64, runner: ubuntu-24.04-arm, environment: newest}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      PIP_NO_CACHE_DIR: "1"
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: ${{ matrix.machine }}
          path: dist
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-file: tools/environments/${{ matrix.environment }}.yml
          environment-name: test
      - name: Run the Python tests on the installed wheel
        run: |
          python -m pip install --no-index --only-binary :all: --find-links dist fatops
          python -m pytest --numprocesses auto
      - name: Build and run the C++ example against the C++ package
        run: |
          mkdir package && tar --extract --file dist/libfatops-*.tar.gz --directory package --strip-components 1
          cmake -S examples/cpp -B build/infer -Dfatops_ROOT="$PWD/package"
          cmake --build build/infer
          build/infer/infer

  # Only this job may ask for PyPI's token, and it runs none of the project's code.
  publish:
    if: github.event_name == 'release'
    needs: test
    runs-on: ubuntu-24.04
    environment:
      name: pypi
      url: https://pypi.org/p/fatops
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - name: Leave out the C++ packages
        run: rm dist/libfatops-*.tar.gz
      - uses: pypa/gh-action-pypi-publish@release/v1

  attach:
    if: github.event_name == 'release'
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - run: gh release upload "$GITHUB_REF_NAME" dist/* --clobber --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
