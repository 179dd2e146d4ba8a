description: "The Booking.com winner at full size: bags of 8, 7 and 5 networks in each of five folds"
kind: blend
members:
  mlp: {kind: bag, size: 8, member: {extends: booking_mlp}}
  gru:
    kind: blend
    members:
      all: {kind: bag, size: 2, member: {extends: booking_gru}}
      no_calendar: {kind: bag, size: 3, first_seed: 2, member: {extends: booking_gru, without: [weekend, season]}}
      no_gap: {kind: bag, size: 1, first_seed: 5, member: {extends: booking_gru, without: [gap]}}
      neither: {kind: bag, size: 1, first_seed: 6, member: {extends: booking_gru, without: [weekend, season, gap]}}
    weights: {all: 2, no_calendar: 3, no_gap: 1, neither: 1}
    calibrations: {}
  xlnet: {kind: bag, size: 5, member: {extends: booking_xlnet}}
weights: {mlp: 0.34, gru: 0.32, xlnet: 0.34}
calibrations: {}
run: {split: folds, metric: hr@4}
search:
  weights.mlp: {low: 0.05, high: 1.0}
  weights.gru: {low: 0.05, high: 1.0}
  weights.xlnet: {low: 0.05, high: 1.0}
