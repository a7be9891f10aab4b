site_name: bayesbandits
theme:
  name: material
  font: false
  features: [content.code.copy]
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: {warnings: false}
validation:
  anchors: warn
nav:
  - index.md
  - Tutorial: tutorial.md
  - How-to:
      - custom-model.md
      - tables.md
      - custom-planner.md
      - extending.md
      - diagnostics.md
      - simulating.md
      - going-live.md
      - storage.md
      - web-service.md
      - evaluating.md
      - large-logs.md
      - command-line.md
      - migrating.md
  - Explanation:
      - defaults.md
      - choosing-a-planner.md
      - beliefs.md
      - planning.md
      - deep-value-iteration.md
      - neural.md
      - papers.md
      - speed.md
      - architecture.md
  - reference.md
