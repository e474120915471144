site_name: resumable
site_description: A resumable PyTorch dataloader with exact mid-epoch checkpoints under DDP
strict: true
hooks: [docs/site.py]
exclude_docs: |
  site.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples, resumable]
not_in_nav: /examples/*
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - Tutorial:
      - tutorial/first-resume.md
      - tutorial/concepts.md
  - Your stack:
      - Lightning: guides/stacks/lightning.md
      - PyTorch: guides/stacks/pytorch.md
      - transformers: guides/stacks/transformers.md
      - TRL: guides/chats.md
      - guides/stacks/accelerate.md
      - guides/stacks/torchtitan.md
      - guides/stacks/deepspeed.md
      - Your own trainer: guides/stacks/own-trainer.md
  - Your own data:
      - guides/samplers.md
      - guides/iterable-datasets.md
      - guides/webdataset.md
  - Build a recipe:
      - guides/pretraining.md
      - guides/annealing.md
      - guides/validation.md
      - guides/images.md
      - guides/audio.md
      - guides/own-stages.md
      - guides/randomness.md
      - guides/remote-data.md
      - guides/dead-links.md
      - guides/batch-inference.md
      - guides/checking.md
  - Run a job:
      - guides/adopting.md
      - guides/slurm.md
      - guides/resizing.md
      - guides/changing-data.md
      - guides/steering.md
      - guides/ramps.md
      - guides/prefetching.md
      - guides/loss-spike.md
      - guides/bad-data.md
      - guides/slow-loader.md
  - Reference:
      - reference/api.md
      - reference/what-resumes.md
      - reference/guarantees.md
      - reference/sources.md
      - reference/mixtures.md
      - reference/packing.md
      - reference/trainer-options.md
      - reference/troubleshooting.md
      - reference/performance.md
      - CHANGELOG.md
  - Internals:
      - CONTRIBUTING.md
      - internals/architecture.md
      - internals/order.md
      - internals/state-format.md
