# Replays five minutes of a trace at its own timestamps, and at twice the speed.
# example-trace.csv is made up: Poisson arrivals with a burst every two minutes, and log-normal lengths.
# Put your own log in its place, or a trace from Azure, BurstGPT or Mooncake.
name: trace-replay
model: Qwen/Qwen3-14B

server:
  gpu: L40S
  flags:
    max-model-len: 8192

workload:
  file: example-trace.csv
  window: {start: 1m, length: 5m}
  speedup: [1, 2]
  max_context_tokens: 8192      # longer requests are left out, and counted in a note
  timeout: 3m

objective: [latency.p50, latency.p95]
constraints:
  - ttft.p95 <= 5s

budget:
  time: 8h
  trials: 20
