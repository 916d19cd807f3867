# Full fine-tuning of an 8B dense model on one node of 8 GPUs of 80 GB: 4 sample, and 4 train.
# It has not been run at this size, or on a GPU. Needs the vllm and datasets extras.
extends: gsm8k

model:
  name: Qwen/Qwen3-8B
  use_peft: false

sampler:
  replicas: 4
  inf_mem_ratio: 0.85
  max_new_tokens: 4096

learner:
  ranks: 4
  gradient_checkpointing: true
  micro_batch_tokens: 16384
  learning_rate: 1.0e-6
  groups_per_step: 64
