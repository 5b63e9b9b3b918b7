site_name: statetree
theme: readthedocs
exclude_docs: "*.py"
nav:
  - Getting started: index.md
  - concepts.md
  - bridges.md
  - runs.md
  - incremental.md
  - clusters.md
  - storage.md
  - trainers.md
  - huggingface.md
  - dcp.md
  - deepspeed.md
  - Migrating from DCP and torch.save: other-formats.md
  - Migrating from FSDP1: state-dicts.md
  - notebook.md
  - cli.md
  - recipes.md
  - api.md
  - versions.md
  - gpu.md
  - reliability.md
  - performance.md
  - comparison.md
  - format.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            extensions: [docs/doctests.py]
            merge_init_into_class: true
