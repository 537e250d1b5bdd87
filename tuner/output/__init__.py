"""Tables, reports and exports, made from a recorded experiment and nothing else."""
