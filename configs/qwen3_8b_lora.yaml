# A LoRA adapter for an 8B model on one GPU of 80 GB. The run is synchronous, so vLLM and the
# learner take turns with the memory. It has not been run at this size, or on a GPU.
# Needs the vllm and datasets extras.
extends: gsm8k

model:
  name: Qwen/Qwen3-8B

sampler:
  max_new_tokens: 4096
  max_staleness: 0
