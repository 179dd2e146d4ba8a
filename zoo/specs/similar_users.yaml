description: What the sequences most like the history chose lately
kind: similar_users
search:
  neighbours: {low: 20, high: 1000, log: true}
  decay: {low: 0.5, high: 1.0}
  half_life: {low: 0.02, high: 1.0, log: true}
