description: "The one to use: counts, two networks and item content propose, and LightGBM and CatBoost rank"
kind: ranker
sources:
  sasrec: {model: {extends: sasrec, train: {patience: 5}}, candidates: 150}
  xlnet:
    # Without its rules for trips, so that it is the same model whatever the columns are called.
    model: {extends: xlnet_smf, negatives: 2048, reverse: false, rare: 0, mask_rate: 0.4, embed_counts: false}
    candidates: 80
  transitions: {model: {extends: transitions}, candidates: 80}
  item_cf: {model: {extends: item_cf, window: 20, neighbours: 200}, candidates: 60}
  content: {model: {kind: content}, candidates: 40, needs: content}
  trending: {model: {extends: popularity, half_life: 0.02}, candidates: 20}
  live: {model: {extends: trending}, candidates: 60, needs: live}
  live_pairs: {model: {extends: recent_pairs}, candidates: 80, needs: live}
  last_steps: {model: {extends: popularity, decay: 0.2}, candidates: 40, needs: sets}
  buy_again: {model: {extends: buy_again}, candidates: 100, needs: repeats}
  similar_users: {model: {extends: similar_users}, candidates: 80, needs: sets}
candidates: 200
features:
  sources: true
  products: true
  co_occurrence: true
  second_order: true
  embeddings: true
  content: true
  popularity: true
  recent_popularity: true
  live: true
  timing: true
  taste: true
  repeats: true
  habit: true
  rhythm: true
  season: true
  baskets: true
  event_types: true
  weights: true
  side_columns: true
sampling: {levels: null, negatives: 40, queries: 60000, keep_rows: false}
boosters:
  catboost: {library: catboost, objective: softmax, trees: 500, learning_rate: 0.08}
  lightgbm: {library: lightgbm, objective: softmax, trees: 200, leaf_rows: 100, feature_share: 0.4, l2: 20}
shortlist: 50
fallback: true
search:
  boosters.catboost.learning_rate: {low: 0.02, high: 0.2, log: true}
  boosters.catboost.depth: {low: 4, high: 8}
  boosters.lightgbm.learning_rate: {low: 0.02, high: 0.2, log: true}
  boosters.lightgbm.leaves: {low: 8, high: 64, log: true}
  boosters.lightgbm.weight: {low: 0.25, high: 4.0, log: true}
