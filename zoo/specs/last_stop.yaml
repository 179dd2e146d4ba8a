description: The commonest successors of the last stop
extends: transitions
window: 1
history: 1
backward: 0.0
