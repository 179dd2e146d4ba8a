description: The KDD Cup 2020 Debiasing system for real use, whose features read nothing after a query
kind: ranker
run: {metric: ndcg@50}
sources:
  retriever: {model: {extends: debias_retriever}, candidates: 700}
  node2vec: {model: {extends: node2vec}, candidates: 300}
  deepwalk: {model: {extends: deepwalk}}
  item_cf: {model: {extends: item_cf}}
  content: {model: {kind: content}, candidates: 100, needs: content}
  sasrec:
    model:
      extends: sasrec
      layers: 1
      dropout: 0.2
      lookahead: 0.0
      user_embedding: true
      content_scale: 1.0  # the contest's vectors are about 25 long, and its SASRec divided them by 25
      train: {epochs: 2}
features:
  sources: true
  co_occurrence: true
  second_order: true
  embeddings: true
  content: true
  popularity: true
  recent_popularity: true
  phase_popularity: true
  timing: true
  taste: true
  repeats: true
screen: 85
sampling: {samples: 6, negatives: 5, rare_weight: 1.5, bare_share: 0.05}
boosters:
  catboost: {library: catboost, weight: 0.6, trees: 250, learning_rate: 0.08, feature_share: 0.4}
  lightgbm: {library: lightgbm, weight: 0.4, trees: 100, learning_rate: 0.08, feature_share: 0.4, leaf_rows: 50, l2: 10.0}
adjustment: {floor: 0.61}
check_share: 0.05
search:
  screen: {low: 58, high: 160}
  sampling.negatives: {low: 5, high: 30, log: true}
  sampling.rare_weight: {low: 1.0, high: 7.0, log: true}
  boosters.catboost.objective: {choices: [binary, softmax]}
  boosters.catboost.learning_rate: {low: 0.02, high: 0.2, log: true}
  boosters.catboost.depth: {low: 4, high: 8}
  boosters.catboost.weight: {low: 0.1, high: 2.0, log: true}
  boosters.lightgbm.objective: {choices: [binary, softmax, lambdarank]}
  boosters.lightgbm.learning_rate: {low: 0.02, high: 0.2, log: true}
  boosters.lightgbm.leaves: {low: 8, high: 63, log: true}
  adjustment.floor: {low: 0.3, high: 1.0}
