site_name: Chervil
site_dir: build/site
strict: true
use_directory_urls: false # so that the site also opens from disk
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette: { primary: green }
  features: [navigation.tabs, navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Guides:
      - guides/tutorial.md
      - guides/onnxruntime.md
      - guides/pytorch.md
      - guides/language-models.md
      - guides/quantising.md
      - guides/deploying.md
      - guides/troubleshooting.md
  - Reference:
      - Interfaces:
          - reference/cli.md
          - reference/profiler.md
          - reference/python.md
          - reference/api.md
          - reference/environment.md
          - reference/onnxruntime.md
          - reference/tensors.md
          - reference/batch.md
      - Models:
          - reference/operators.md
          - reference/pytorch.md
          - reference/language-models.md
          - reference/tensorflow.md
          - reference/stablehlo.md
          - reference/nnef.md
          - reference/cuda-kernels.md
          - reference/convert.md
      - Devices:
          - reference/devices.md
          - reference/gpu.md
          - reference/tensor-cores.md
          - reference/xla.md
          - reference/openvx.md
          - reference/web.md
          - reference/native.md
          - reference/platforms.md
      - Behaviour:
          - reference/shapes.md
          - reference/precision.md
          - reference/numerics.md
          - reference/storage.md
          - reference/performance.md
      - reference/glossary.md
  - Internals:
      - architecture.md
      - internals/front-ends.md
      - internals/rules.md
      - internals/lowering.md
      - internals/devices.md
      - internals/extending.md
      - internals/testing.md
