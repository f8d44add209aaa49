"""Run text through a model, a layer at a time, and keep what a fit needs."""
