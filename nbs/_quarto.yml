project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1050px

website:
  title: fastai_lmfast
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
        contents:
          - tutorials/switching.ipynb
          - tutorials/intents.ipynb
          - tutorials/ulmfit.ipynb
          - tutorials/learning_curve.ipynb
          - tutorials/checkpoints.ipynb
          - tutorials/growing.ipynb
          - tutorials/distilgpt2.ipynb
          - tutorials/chat.ipynb
          - tutorials/distributed.ipynb
          - tutorials/fastai1.ipynb
      - how_it_works.ipynb
      - benchmarks.md
      - sources.md
      - formats.md
      - reference.ipynb
      - flags.ipynb
      - section: All modules
        contents:
          - settings.ipynb
          - errors.ipynb
          - generation.ipynb
          - causal_lm.ipynb
          - saved.ipynb
          - ray.ipynb
          - auto: common
          - auto: read
          - auto: text
          - auto: store
          - auto: stream
          - auto: checkpoint
          - auto: step
          - auto: pretrained
          - auto: resume
          - auto: data
          - auto: callback
          - auto: classifying
          - auto: training
          - auto: v1
          - auto: cli
