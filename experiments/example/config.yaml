# As resolved. `tuner resume` accepts a change to `budget` only.
name: example
model: HuggingFaceTB/SmolLM2-135M-Instruct
server:
  launcher: process
  command:
  - vllm
  gpu: null
  flags:
    enforce-eager: true
    dtype: float32
    block-size: 32
    max-model-len: 2048
  env: {}
  cpus: null
  startup_timeout: 900.0
  calibration: null
  noise: 0.01
baseline:
  max-num-seqs: 1
  enable-prefix-caching: false
search:
  max-num-seqs:
  - 8
  enable-prefix-caching:
  - true
  - false
sampler: guided
workload:
  shared_prefix_tokens: 128
  system_prompt: null
  prompt_tokens:
    min: 24
    max: 24
  output_tokens:
    min: 8
    max: 8
  enable_thinking: null
  request_fields: {}
  calls: []
  concurrency:
  - 1
  - 4
  rate: null
  speedup: null
  burstiness: 1.0
  window: null
  think_time: null
  turns: null
  requests: 8
  warmup: true
  timeout: 120.0
  stall_timeout: 60.0
  ignore_eos: true
  file: null
  max_context_tokens: null
  tiers: []
objective:
- latency.p50
- latency.p95
constraints: []
quality:
  check: true
  max_perplexity_increase: 0.03
  max_retrieval_drop: 0.05
  command: null
  max_score_drop: 0.01
  timeout: 1800.0
budget:
  time: null
  trials: 40
  exhaust: false
confirm:
  launches: 3
  min_gain: 0.02
  finalists: 3
seed: 0
