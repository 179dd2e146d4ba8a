description: Item-to-item co-occurrence, weighted by position, time, activity and popularity
kind: item_cf
pairs: {decay: 0.85, step_floor: 0.2, time_floor: 0.2}
recency: {decay: 0.8, step_floor: 0.1}
search:
  popularity_power: {low: 0.0, high: 0.7}
  backward: {low: 0.2, high: 1.0}
  pairs.decay: {low: 0.5, high: 1.0}
  pairs.step_floor: {low: 0.0, high: 0.5}
  pairs.time_floor: {low: 0.0, high: 1.0}
  recency.decay: {low: 0.3, high: 1.0}
  recency.step_floor: {low: 0.0, high: 0.5}
  recency.time_floor: {low: 0.1, high: 1.0}
