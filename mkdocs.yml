# `make site` builds this. The pages link to one another as they do in a clone, so the site's root is the clone's.
site_name: Stolon
docs_dir: .
strict: true
theme:
  name: readthedocs
  highlightjs: false  # which would come from another site

exclude_docs: |
  /*
  !/*.md
  !/docs/
  !/examples/
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - README.md
  - Guides:
      - docs/install.md
      - docs/usage.md
      - docs/command-line.md
      - docs/generation.md
      - docs/serving.md
      - docs/drop-ins.md
      - docs/memory.md
      - docs/runtime.md
      - docs/gpu.md
      - docs/distributed.md
      - docs/training.md
      - docs/losses.md
      - docs/lora.md
      - docs/data-parallel.md
      - docs/checkpoints.md
  - Reference:
      - docs/api.md
      - docs/operators.md
      - docs/quantization.md
      - docs/classical.md
      - docs/cache.md
      - docs/platforms.md
      - docs/limits.md
      - docs/performance.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - docs/compiler.md
      - docs/executor.md
      - docs/wire.md
      - CONTRIBUTING.md
