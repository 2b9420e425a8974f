# Zensical builds the manual, and reads the settings of MkDocs.
site_name: lens-circuits
site_dir: out/site
use_directory_urls: false

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false  # the theme would otherwise fetch its fonts from Google
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            preload_modules: [circuits, interventions]
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_unknown_params: false  # one entry may explain several arguments, or one of the shared keywords
              warn_missing_types: false

nav:
  - Start: index.md
  - tutorial.md
  - Setting up:
      - tasks.md
      - engines.md
  - Finding circuits:
      - methods.md
      - circuits.md
      - learning.md
      - features.md
  - Explaining and changing:
      - graphs.md
      - explaining.md
      - tracing.md
      - hooks.md
      - finetuning.md
  - Four papers:
      - studies.md
      - bias.md
      - reserve.md
      - core.md
      - continual.md
  - Reference:
      - conventions.md
      - results.md
      - devices.md
      - benchmarks.md
      - api.md
      - architecture.md
      - changelog.md
