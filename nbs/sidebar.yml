# The manual has one sidebar, and each part of the source its own. One for all makes every page slower to build.
website:
  sidebar:
    - id: manual
      style: floating # the later sidebars take this over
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
    - { id: weights, contents: [{ section: Weights, contents: weights/*.ipynb }] }
    - { id: ops, contents: [{ section: Ops, contents: ops/*.ipynb }] }
    - { id: experts, contents: [{ section: Experts, contents: experts/*.ipynb }] }
    - { id: model, contents: [{ section: Model, contents: model/*.ipynb }] }
    - { id: decode, contents: [{ section: Decode, contents: decode/*.ipynb }] }
    - { id: costs, contents: [{ section: Costs, contents: costs/*.ipynb }] }
    - { id: engine, contents: [{ section: Engine, contents: engine/*.ipynb }] }
    - { id: pocket, contents: [{ section: The pocket model, contents: pocket/*.ipynb }] }
    - { id: lab, contents: [{ section: Lab, contents: lab/*.ipynb }] }
    - { id: server, contents: [{ section: Server, contents: server/*.ipynb }] }
    - { id: appendix, contents: [{ section: Appendix, contents: [cli.ipynb, errors.ipynb, files.ipynb, progress.ipynb] }] }
