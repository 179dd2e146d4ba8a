description: Item CF times the similarities of node2vec (squared), DeepWalk and text
extends: item_cf
pairs: {decay: 0.9, step_floor: 0.5, time_floor: 0.5}
recency: {decay: 0.9, step_floor: 0.5}
embeddings:
  node2vec: {model: {extends: node2vec}, power: 2}
  deepwalk: {model: {extends: deepwalk}, power: 1}
content: {text: 1}
rarity_floor: 0.2
novelty_floor: 0.5
search:
  embeddings.node2vec.power: {low: 1, high: 4}
  embeddings.deepwalk.power: {low: 1, high: 4}
  novelty_floor: {low: 0.3, high: 1.0}
