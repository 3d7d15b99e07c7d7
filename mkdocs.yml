# The documentation as a site: ./dev docs. tools/site/hooks.py adds the pages outside docs/ and the API references.
site_name: fatops
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site also opens from the file system.
hooks:
  - tools/site/hooks.py

validation:
  anchors: warn
  unrecognized_links: warn
  absolute_links: warn

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.top, content.code.copy, search.highlight]
  palette: {primary: blue grey, accent: deep orange}
extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # As GitHub makes anchors.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # The reference is read from the sources, so it needs no build.
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            # Without warnings, one entry may describe several parameters.
            docstring_options: {warnings: false, returns_multiple_items: false, returns_named_value: false}

nav:
  - Start:
      - Overview: index.md
      - install.md
      - demo.md
  - Run a repository:
      - dropins.md
      - models.md
      - detectors.md
      - stylegan.md
      - minkowski.md
      - spconv.md
      - torchsparse.md
      - point_clouds.md
      - dain.md
  - Train:
      - pytorch.md
      - sparse.md
      - host_time.md
  - Ship:
      - shipping.md
      - onnx.md
      - libtorch.md
      - recorded_networks.md
      - cpp.md
      - c.md
      - arm.md
  - Diagnose:
      - troubleshooting.md
      - images.md
      - inspect.md
  - Benchmark:
      - performance.md
      - performance/*.md
      - bench/README.md
  - Reference:
      - Operators:
          - operators/*.md
      - api/python.md
      - api/cpp.md
      - compatibility.md
      - CHANGELOG.md
  - Contribute:
      - CONTRIBUTING.md
      - architecture.md
      - testing.md
      - releases.md
      - tests/emulator/README.md
