project:
  type: website
  resources: [plotly.min.js]

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: scroll
    grid:
      body-width: 1200px # code is up to 120 columns wide

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
