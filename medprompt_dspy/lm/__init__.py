"""Everything between a predictor and a model."""
