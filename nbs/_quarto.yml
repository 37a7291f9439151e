# The site's options are in the _quarto.yml at the top of the repository. nbdev writes nbdev.yml.
project:
  type: website

metadata-files: [nbdev.yml, sidebar.yml, ../_quarto.yml]
