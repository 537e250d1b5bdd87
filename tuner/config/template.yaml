# `tuner doctor` checks this file, `tuner plan` predicts the night, and `tuner run` does the job.
model: $model

server:
  launcher: $launcher
  $gpu
  command: vllm               # the program, or a list; `serve MODEL ...` is appended
  flags:                      # fixed for every launch, in vLLM's own names
    max-model-len: 8192
  # env: {HF_TOKEN: "$${HF_TOKEN}"}   # secrets are stored by name only

baseline:                     # what runs today; empty means vLLM's defaults
  # max-num-seqs: 2
  # enable-prefix-caching: false

# Without `search`, the tuner tries the batch limits, chunked prefill, prefix caching and,
# where the GPU has it, FP8. Any vLLM flag, or `model`, can be listed instead.
# search:
#   max-num-seqs: {min: 4, max: 512}      # whole numbers double unless `step` is given
#   max-num-batched-tokens: [512, 2048, 8192]
#   quantization: [none, fp8]             # `none` leaves the flag out

workload:                     # make this look like your traffic: the winner depends on it
  concurrency: [1, 4, 16]     # users at once; or `rate: [2, 5]`, requests a second
  requests: 64                # measured at each level
  shared_prefix_tokens: 512   # a system prompt that every request starts with
  prompt_tokens: {min: 200, max: 1200}
  output_tokens: 200
  # file: traffic.jsonl       # your own prompts or a trace, in place of the three lines above

objective: [latency.p50, latency.p95]   # their geometric mean over the levels is minimised

constraints:                  # must hold at every level
  - error_rate <= 1%
  # - ttft.p95 <= 2s
  # - itl.p99 <= 200ms

quality:
  check: true                 # FP8 must answer as well as the baseline before it can win

budget:
  time: 8h                    # confirmation included
  trials: 40                  # the search ends sooner once more launches are unlikely to gain

seed: 0
