site_name: lens-arith
site_dir: build/site
# The pages then open from the disk too, with no server.
use_directory_urls: false
watch: [README.md, lens_arith, notebooks]

nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - transformerlens.md
  - Manual:
      - explorer.md
      - api.md
      - results.md
      - numbers.md
      - explanations.md
      - circuits.md
      - graphs.md
      - language-models.md
      - comparing.md
      - models.md
      - training.md
      - command-line.md
      - files.md
      - methods.md
      - glossary.md
  - Results:
      - findings.md
      - findings-explanations.md
      - findings-graphs.md
      - findings-arithmetic.md
      - findings-training.md
      - findings-products.md
      - findings-rounding.md
      - findings-integers.md
      - papers.md
      - performance.md
  - Reference: reference.md
  - Extending:
      - architecture.md
      - reference-extending.md
      - CONTRIBUTING.md
  - CHANGELOG.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false # Its fonts would come from another host.
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

extra:
  polyfills: [assets/iframe-worker.js]

hooks: [scripts/site_pages.py]

plugins:
  - search
  - offline # It writes the search index as a script, which a page on disk can load.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/site_docstrings.py]
            # One entry may explain several parameters. tests/test_help.py checks their names.
            docstring_options: {warnings: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
