# The reading order.
website:
  sidebar:
    contents:
      - index.ipynb
      - 00_tour.ipynb
      - section: Manual
        contents: manual/*.ipynb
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
      - section: Engine
        contents: engine/*.ipynb
      - section: The pocket model
        contents: pocket/*.ipynb
      - section: Lab
        contents: lab/*.ipynb
      - section: Appendix
        contents: [cli.ipynb, errors.ipynb, files.ipynb]
