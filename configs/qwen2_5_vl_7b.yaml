# Full fine-tuning of a 7B vision-language model on one node of 8 GPUs of 80 GB: 4 sample, 4 train.
# It has not been run at this size, or on a GPU. Needs the vllm and deepspeed extras.
extends: visual_qa

model:
  use_peft: false
  freeze_vision_modules: false
  fix_vit: true

sampler:
  replicas: 4
  inf_mem_ratio: 0.85

learner:
  ranks: 4
  strategy: deepspeed
  zero_stage: 3
  gradient_checkpointing: true
  learning_rate: 1.0e-6
  groups_per_step: 32
