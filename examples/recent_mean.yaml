description: A weighted mean of the latest items
kind: recent_mean
width: 32
search:
  lags: {low: 1, high: 8}
