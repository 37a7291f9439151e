# The manual, and then the source in its reading order.
website:
  sidebar:
    contents:
      - index.ipynb
      - 00_tour.ipynb
      - section: How to
        contents:
          - manual/10_install.ipynb
          - manual/11_flash_next.ipynb
          - manual/12_cache_policy.ipynb
          - manual/13_quant_type.ipynb
          - manual/14_architecture.ipynb
          - manual/15_serve.ipynb
      - section: Look up
        contents:
          - manual/02_reference.ipynb
          - manual/00_benchmarks.ipynb
          - manual/01_limits.ipynb
      - section: Four reports, rerun
        contents: reports/*.ipynb
      - text: "---"
      - section: Weights
        contents: weights/*.ipynb
      - section: Ops
        contents: ops/*.ipynb
      - section: Experts
        contents: experts/*.ipynb
      - section: Model
        contents: model/*.ipynb
      - section: Decode
        contents: decode/*.ipynb
      - section: Costs
        contents: costs/*.ipynb
      - section: Engine
        contents: engine/*.ipynb
      - section: The pocket model
        contents: pocket/*.ipynb
      - section: Lab
        contents: lab/*.ipynb
      - section: Server
        contents: server/*.ipynb
      - section: Appendix
        contents: [cli.ipynb, errors.ipynb, files.ipynb, progress.ipynb]
