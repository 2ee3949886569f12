site_name: pathembed
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn
theme:
  font: false # Fonts would come from another host.
  features: [content.code.copy, navigation.sections, navigation.footer]
markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters: ["!^_"]
nav:
  - Start here:
      - index.md
      - tutorial.md
      - python.md
  - How to:
      - embedding.md
      - collections.md
      - quality.md
      - tissue.md
      - retrieval.md
      - evaluation.md
      - scoring.md
      - web.md
      - encoders.md
      - training.md
      - gpus.md
      - scale.md
      - deployment.md
  - Reference:
      - commands.md
      - api.md
      - slides.md
      - formats.md
      - performance.md
  - Development:
      - architecture.md
      - contributing.md
