description: The items that were commonest lately
extends: popularity
half_life: 0.02
