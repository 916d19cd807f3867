# Full fine-tuning of a 30B mixture of experts on three nodes of 8 GPUs of 80 GB: 8 sample, 16 train.
# It has not been run at this size, or on a GPU. Needs the vllm and datasets extras, and on several
# nodes store.database_url and store.blob_url.
extends: qwen3_8b

model:
  name: Qwen/Qwen3-30B-A3B

sampler:
  replicas: 4
  inf_tp_size: 2
  inf_ep_size: 2

learner:
  ranks: 16
  ep_size: 8
  output_router_logits: true
  groups_per_step: 128
