# `make docs` builds the site with Zensical, which reads MkDocs' settings.
site_name: anyattn
site_description: Exact, fused attention for Python
site_dir: build/site
use_directory_urls: false # So that the built pages also open as plain files.

theme:
  font: false
  features: [navigation.sections, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

nav:
  - Guides:
      - index.md
      - masks.md
      - serving.md
      - kv-cache.md
      - training.md
      - derivatives.md
      - distributed.md
      - gpu.md
      - webgpu.md
  - Switching:
      - PyTorch: switching/pytorch.md
      - transformers: switching/transformers.md
      - FlexAttention: switching/flex-attention.md
      - flash-attn: switching/flash-attn.md
      - JAX and Flax: switching/jax.md
      - ONNX: switching/onnx.md
  - Tools:
      - cli.md
      - benchmark.md
      - tuning.md
      - inspect.md
      - elsewhere.md
      - c.md
      - cuda.md
      - wgsl.md
      - iree.md
      - max.md
  - Reference:
      - api.md
      - functions.md
      - support.md
      - benchmark-reference.md
      - speed.md
      - architecture.md
