description: The commonest items, whatever the history
kind: popularity
search:
  half_life: {choices: [null, 0.01, 0.03, 0.1, 0.3]}
