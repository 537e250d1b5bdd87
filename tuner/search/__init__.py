"""The Optuna loop, its sampler, early stops, the quality gate and confirmation."""
