"""The formats that a result is deployed in. `tuner.output.export` is the way in."""
