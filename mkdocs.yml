site_name: fastlstm
theme: readthedocs
nav:
  - index.md
  - Guides:
      - layers.md
      - cells.md
      - streaming.md
      - quantization.md
      - models.md
      - forecasting.md
      - model-files.md
      - training.md
      - ladder.md
      - pytorch.md
      - pytorch-modules.md
      - keras.md
      - jax.md
      - interop.md
      - cpp.md
  - Reference:
      - performance.md
      - troubleshooting.md
      - limits.md
      - api.md
      - changelog.md
  - Development:
      - architecture.md
      - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
