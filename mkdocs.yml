site_name: isogloss
site_description: Put embedding spaces into one, and learn how well that works.
theme:
  font: false # or every reader's browser would call a font server
nav:
  - index.md
  - How-tos:
      - how-to/glossary.md
      - how-to/change-encoder.md
      - how-to/carry-a-model.md
      - how-to/change-over-time.md
      - how-to/own-method.md
      - vecmap-and-muse.md
  - Reference:
      - usage.md
      - training.md
      - formats.md
      - alignment-file.md
      - methods.md
      - studies.md
      - api.md
      - terms.md
  - Background:
      - auto.md
      - verdict.md
      - ranking.md
      - migration.md
      - findings.md
      - architecture.md
      - engine.md
  - Benchmarks:
      - benchmarks.md
      - benchmarks/verdict.md
      - benchmarks/ranking.md
      - benchmarks/text.md
      - benchmarks/migration.md
      - benchmarks/tables.md
      - benchmarks/engine.md
      - benchmarks/devices.md
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options: {warn_missing_types: false, warnings: false}
