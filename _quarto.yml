project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true

website:
  title: sqlrl_lab
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Guides
        contents: guides/*.ipynb
      - section: Experiments
        contents: experiments/*.ipynb
      - section: Source
        contents:
          - auto: api
