"""Code that the experiment scripts share: models, baselines, timing and result files."""
