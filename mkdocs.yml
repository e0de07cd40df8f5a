# 'make docs' builds the manual into build/site. docs/site_hooks.py adds the pages that are not in docs/.
site_name: chunkdata
site_dir: build/site
strict: true
use_directory_urls: false  # so that it opens from a folder, with no server
hooks: [docs/site_hooks.py]
exclude_docs: "*.py*"

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, toc.integrate]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}  # **options

nav:
  - Home: index.md
  - Guides:
      - start.md
      - pretrain.md
      - nanogpt.md
      - fine-tune.md
      - vision.md
      - post-training.md
      - distill.md
      - evaluate.md
      - incidents.md
      - migrating.md
  - Data:
      - readers.md
      - storage.md
      - sample-shapes.md
      - optimize.md
      - extending.md
  - Rows and batches:
      - tasks.md
      - fields.md
      - images.md
      - tokenizers.md
      - chat-masks.md
      - kimi-k3.md
      - models.md
  - Runs:
      - distributed.md
      - state.md
      - mixing.md
      - recipes.md
      - changes.md
      - trace.md
      - trainers.md
  - Look-up:
      - glossary.md
      - command-line.md
      - api.md
      - docstrings.md
  - The project:
      - performance.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
