description: The KDD Cup 2020 Debiasing system for real use. Graph retrieval, boosted ranking and a lift for rare items.
kind: ranker
run: {metric: ndcg@50}
sources:
  retriever: {model: {extends: debias_retriever}, candidates: 1000}
  node2vec: {model: {extends: node2vec}}
  deepwalk: {model: {extends: deepwalk}}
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
screen: 58
sampling: {samples: 6, negatives: 5, rare_weight: 2.0}
boosters:
  catboost: {library: catboost, weight: 0.6, trees: 400}
  lightgbm: {library: lightgbm, weight: 0.4, trees: 150}
adjustment: {floor: 0.61}
search:
  screen: {low: 30, high: 100}
