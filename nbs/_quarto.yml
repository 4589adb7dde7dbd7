project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1000px
    html-math-method: mathml  # needs no script from elsewhere

website:
  title: hubnotes
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/audit.ipynb
          - guides/ship.ipynb
          - guides/explain.ipynb
          - guides/classify.ipynb
          - guides/scale.ipynb
          - guides/experiments.ipynb
          - guides/extend.ipynb
          - guides/batches.ipynb
          - guides/how_it_works.ipynb
          - guides/findings.ipynb
          - guides/findings_retrieval.ipynb
          - guides/performance.ipynb
          - guides/limits.ipynb
          - guides/contributing.ipynb
      - section: Experiments
        contents: experiments/*
      - section: API
        contents: api/**
