pull_options: ""
study_options: ""
data:
  vecmap: { pairs: en-de en-es en-fi en-it }
  muse: { pairs: en-es en-fr en-it en-de en-ru }
studies:
  vecmap: { data: vecmap, pairs: en-de en-es en-fi en-it }
  ablation: { data: vecmap, pairs: en-de en-es en-fi en-it }
  csls-grid: { data: vecmap, pairs: en-de en-es en-fi en-it }
  cutoff-grid: { data: vecmap, pairs: en-de en-es en-fi en-it }
  stochastic-grid: { data: vecmap, pairs: en-de en-es en-fi en-it }
  refinement: { data: muse, pairs: en-es en-fr en-it en-de en-ru }
  supervised: { data: muse, pairs: en-es en-fr en-de en-ru }
  seed-size: { data: muse, pairs: en-es }
