description: The items that were commonest lately, counted live
kind: trending
search:
  half_life: {choices: [null, 600, 3600, 21600, 86400, 604800]}
