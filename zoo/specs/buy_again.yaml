description: "The history's own items: decayed counts, times each item's rate of being rebought"
kind: buy_again
search:
  decay: {low: 0.1, high: 1.0}
  rate_power: {low: 0.0, high: 1.0}
