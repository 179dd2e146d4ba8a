description: Recency-weighted counts of what follows what
kind: transitions
search:
  window: {low: 1, high: 40, log: true}
  gap_power: {low: 0.0, high: 2.0}
  backward: {low: 0.0, high: 1.0}
  source_power: {low: 0.0, high: 1.0}
  recency_power: {low: 0.0, high: 3.0}
