# `dvc repro` downloads the papers' data and runs every study that needs no text corpus.
# Outputs persist, so that an interrupted stage resumes.
stages:
  pull:
    foreach: ${data}
    do:
      cmd: isogloss data pull ${key} --pairs ${item.pairs} -o data/${key} ${pull_options}
      deps:
        - src/isogloss/studies/download.py
      outs:
        - data/${key}:
            persist: true
  study:
    foreach: ${studies}
    do:
      cmd: isogloss study ${key} --data data/${item.data} --pairs ${item.pairs} -o results/${key} ${study_options}
      deps:
        - data/${item.data}
        - src/isogloss
        - constraints.txt
      outs:
        - results/${key}:
            persist: true
