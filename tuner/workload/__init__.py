"""What is sent: synthetic shapes, prompt files, traces, calls and tiers."""
