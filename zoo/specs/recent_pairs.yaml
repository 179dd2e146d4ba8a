description: What has lately followed a history's newest items, counted live
kind: recent_pairs
search:
  history: {low: 1, high: 10}
  decay: {low: 0.1, high: 1.0}
