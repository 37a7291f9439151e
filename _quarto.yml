project:
  type: website
  resources: [plotly.min.js]

format:
  html:
    theme: [cosmo, site.scss]
    toc: true
    code-overflow: scroll
    grid:
      body-width: 1200px # code is up to 120 columns wide

website:
  navbar:
    background: primary
    search: true
    left:
      - { text: Tour, href: 00_tour.ipynb }
      - text: Chapters
        menu:
          - { text: Quant formats, href: weights/00_formats.ipynb }
          - { text: The expert cache, href: experts/02_cache.ipynb }
          - { text: The PCIe-share search, href: experts/05_share.ipynb }
          - { text: MTP speculation, href: decode/11_speculation.ipynb }
          - { text: The multi-GPU split, href: decode/12_split_at_work.ipynb }
          - { text: Low RAM, href: experts/07_low_ram.ipynb }
      - text: Source
        menu:
          - { text: Weights, href: weights/00_formats.ipynb }
          - { text: Ops, href: ops/00_compile.ipynb }
          - { text: Experts, href: experts/00_store.ipynb }
          - { text: Model, href: model/00_config.ipynb }
          - { text: Decode, href: decode/00_sampling.ipynb }
          - { text: Costs, href: costs/00_machines.ipynb }
          - { text: Engine, href: engine/00_settings.ipynb }
          - { text: The pocket model, href: pocket/00_corpus.ipynb }
          - { text: Lab, href: lab/10_figures.ipynb }
          - { text: Server, href: server/00_protocol.ipynb }
          - { text: Appendix, href: cli.ipynb }
      - { text: Reference, href: manual/02_reference.ipynb }
      - { text: Benchmarks, href: manual/00_benchmarks.ipynb }
      - { text: Limits, href: manual/01_limits.ipynb }
