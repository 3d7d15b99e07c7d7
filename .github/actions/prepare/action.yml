name: prepare
description: Gives a hosted x86-64 runner what ./dev needs.
runs:
  using: composite
  steps:
    # A runner promises only 14 GB of free disk, which the environments nearly fill. docs/releases.md has their sizes.
    - name: Remove the SDKs that fatops does not use
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup && df -h .
      shell: bash
    - name: Install GoogleTest's sources, for the aarch64 tests
      run: sudo apt-get update && sudo apt-get install --yes googletest
      shell: bash
    - uses: mamba-org/setup-micromamba@v3
      with:
        init-shell: none
        post-cleanup: none
