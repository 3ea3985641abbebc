"""The failures that break real clusters: `experiments/field` has one file for each kind."""
