"""The machine under the server: its GPUs, CPUs and models, before and during a run."""
