description: The history's own items, by their plain counts
extends: buy_again
decay: 1.0
rate_power: 0.0
