description: debias_ranker with what only a contest allows, such as later clicks and later counts
extends: debias_ranker
contest: true
sources:
  retriever: {reads: shifted}
  later: {model: {extends: debias_retriever}, candidates: 300, reads: later, needs: times}
features:
  later_popularity: true
  phase_profile: true
screen: 135
adjustment: {rare_boost: 3.0}
