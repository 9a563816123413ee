site_name: nbddp
strict: true
use_directory_urls: false # so that site/index.html opens without a server
exclude_docs: site_hooks/
hooks: [docs/site_hooks/generated_pages.py]

nav:
  - Overview: index.md
  - Guides:
      - tutorial.md
      - auto.md
      - own-loop.md
      - frameworks.md
      - large-models.md
      - watching.md
      - long-runs.md
      - experiments.md
      - clusters.md
      - export.md
      - troubleshooting.md
  - Reference:
      - glossary.md
      - launching.md
      - magic.md
      - helpers.md
      - training.md
      - transfer.md
      - libraries.md
      - sharding.md
      - displays.md
      - debugging.md
      - monitoring.md
      - checkpoints.md
      - detached.md
      - sweeps.md
      - scripts.md
      - run-folder.md
      - gpus.md
      - nodes.md
      - slurm.md
      - ssh.md
      - ray.md
      - security.md
      - performance.md
      - comparison.md
      - reference.md
  - Contributing:
      - architecture.md
      - testing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site_hooks/docstring_lists.py]
            docstring_style: null
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
