"""The Debiasing track of the KDD Cup 2020."""
