# People and a batch job share one server. The people must be answered promptly;
# within that, the batch job should get as much done as it can.
name: two-tiers
model: Qwen/Qwen3-14B

server:
  gpu: L40S
  flags:
    max-model-len: 8192

search:
  scheduling-policy: [fcfs, priority]
  max-num-seqs: {min: 16, max: 128}
  max-num-batched-tokens: [512, 1024, 2048, 4096]
  quantization: [none, fp8]
  kv-cache-dtype: [auto, fp8]

workload:
  concurrency: 48
  requests: 256
  timeout: 5m
  tiers:
    - name: interactive
      weight: 3
      priority: 0               # lower goes first
      shared_prefix_tokens: 1024
      prompt_tokens: {min: 50, max: 400}
      output_tokens: {min: 50, max: 200}
      constraints:
        - ttft.p95 <= 2s
    - name: batch
      weight: 1
      priority: 10
      prompt_tokens: {min: 3000, max: 6000}
      output_tokens: 300
      constraints:
        - latency.p95 <= 2m

objective: [interactive/latency.p95, batch/throughput]

budget:
  time: 8h
  trials: 40
