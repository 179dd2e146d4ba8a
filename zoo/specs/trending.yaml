description: The items that were commonest lately, counted live
kind: trending
