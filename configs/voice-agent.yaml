# A voice agent, from one call to 256. Speech starts with the first token and must not run dry,
# so the tails of TTFT and of the gaps between tokens are the limits.
name: voice-agent
model: Qwen/Qwen3-8B

server:
  gpu: L40S
  flags:
    max-model-len: 4096

workload:
  concurrency: [1, 16, 64, 256]
  requests: 512                 # enough for a p99, which needs 300
  timeout: 30s
  stall_timeout: 5s
  shared_prefix_tokens: 768
  prompt_tokens: {min: 20, max: 80}
  output_tokens: {min: 20, max: 60}
  enable_thinking: false

objective: [ttft.p99, itl.p99]
constraints:
  - ttft.p99 <= 600ms
  - itl.p99 <= 200ms
  - error_rate <= 0.5%

budget:
  time: 8h
  trials: 30
