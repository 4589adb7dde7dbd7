project:
  type: website
  output-dir: _docs

format:
  html:
    theme: default  # the others load fonts from elsewhere
    css: site.css
    toc: true
    toc-location: left
    lightbox: true
    code-overflow: wrap
    grid:
      body-width: 1100px
      margin-width: 0px
    html-math-method: mathml  # needs no script from elsewhere

website:
  title: hubnotes
  navbar:
    search: true
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Your embeddings
        contents: [guides/audit.ipynb, guides/ship.ipynb, guides/scale.ipynb]
      - section: Your texts
        contents: [guides/classify.ipynb]
      - section: Your research
        contents: [guides/experiments.ipynb, guides/explain.ipynb, guides/extend.ipynb, guides/batches.ipynb]
      - section: Look up
        contents:
          - guides/reference.ipynb
          - guides/command.ipynb
          - guides/glossary.ipynb
          - guides/how_it_works.ipynb
          - guides/performance.ipynb
          - guides/limits.ipynb
      - section: Experiments
        contents:
          - section: The study of hubs
            contents:
              - guides/findings.ipynb
              - experiments/hubs.ipynb
              - experiments/hub_anatomy.ipynb
              - experiments/small_gallery.ipynb
              - experiments/remedies.ipynb
              - experiments/explanations.ipynb
              - experiments/hub_growth.ipynb
          - section: The study of retrieval
            contents:
              - guides/findings_retrieval.ipynb
              - experiments/retrieval.ipynb
              - experiments/corpus_size.ipynb
              - experiments/few_labels.ipynb
              - experiments/evidence.ipynb
              - experiments/trust.ipynb
          - section: The audit
            contents: [experiments/audit.ipynb, experiments/retrieval_fixes.ipynb]
      - section: Internals
        contents:
          - guides/contributing.ipynb
          - auto: api/**
