description: The history's own items, by the plain counts of their target events
extends: buy_again
decay: 1.0
rate_power: 0.0
weight_power: 0.0
evidence: 0.0
