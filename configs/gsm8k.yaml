# GRPO on GSM8K, for one or more GPUs: vLLM samples while the learner trains a LoRA adapter.
# It has not been run on a GPU. Needs the vllm and datasets extras.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  use_peft: true

data:
  train: hf:openai/gsm8k
  eval: hf:openai/gsm8k
  hf_config: main
  system_prompt: Solve the problem step by step, and end with the final number.

sampler:
  max_prompt_tokens: 512
  max_new_tokens: 512
  eval_temperature: 0

rewards: [last_number]

learner:
  max_steps: 200
  groups_per_step: 32
  learning_rate: 2.0e-5
  lr_scheduler_type: cosine
  warmup_steps: 10
  eval_steps: 25
