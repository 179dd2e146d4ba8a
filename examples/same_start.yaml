kind: same_start
search:
  neighbours: {low: 20, high: 1000, log: true}
