# A chat service at its busy hour: 40, 50 and 60 users in conversations of several turns.
# A reply that takes over a minute counts as an error.
name: chat-service
model: Qwen/Qwen3-14B

server:
  gpu: L40S
  flags:
    max-model-len: 8192

workload:
  concurrency: [40, 50, 60]
  think_time: {min: 1s, max: 5s}
  timeout: 60s
  shared_prefix_tokens: 512
  turns: {min: 1, max: 6}
  prompt_tokens: {min: 30, max: 400}
  output_tokens: {min: 80, max: 320}
  enable_thinking: false

objective: [latency.p50, latency.p95]
constraints:
  - error_rate <= 1%

budget:
  time: 8h
  trials: 40
