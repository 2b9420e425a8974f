site_name: lens-circuits
site_dir: out/site
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the theme would otherwise fetch its fonts from Google
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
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
  - index.md
  - Start:
      - tutorial.md
  - Prompts and models:
      - tasks.md
      - engines.md
  - Finding circuits:
      - methods.md
      - conventions.md
      - circuits.md
      - learning.md
      - features.md
  - Explaining and showing:
      - explaining.md
      - results.md
  - Changing a model:
      - hooks.md
      - finetuning.md
  - Four papers:
      - studies.md
      - bias.md
      - reserve.md
      - core.md
      - continual.md
  - Reference:
      - devices.md
      - benchmarks.md
      - api.md
      - architecture.md
