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
          - tutorials/ulmfit.ipynb
          - tutorials/learning_curve.ipynb
          - tutorials/checkpoints.ipynb
          - tutorials/distilgpt2.ipynb
          - tutorials/distributed.ipynb
          - tutorials/fastai1.ipynb
      - how_it_works.ipynb
      - benchmarks.md
      - sources.md
      - formats.md
      - section: API
        contents:
          - text/sources.ipynb
          - store/build.ipynb
          - store/core.ipynb
          - text/preprocessor.ipynb
          - stream/preloader.ipynb
          - data/loader.ipynb
          - data/loaders.ipynb
          - callback/fraction.ipynb
          - callback/throughput.ipynb
          - callback/metrics.ipynb
          - checkpoint/core.ipynb
          - callback/lazy.ipynb
          - callback/save.ipynb
          - settings.ipynb
          - errors.ipynb
          - ray.ipynb
          - cli/main.ipynb
      - section: All modules
        contents:
          - report.ipynb
          - files.ipynb
          - blobs.ipynb
          - manifest.ipynb
          - parallel.ipynb
          - auto: text
          - auto: store
          - auto: stream
          - auto: checkpoint
          - auto: data
          - auto: callback
          - auto: v1
          - auto: cli
