# Time-R1: say when something happens in a video. It has not been run on a GPU.
# Point data.train at Charades annotations, and data.video_folder at the videos.
model:
  name: Qwen/Qwen2.5-VL-3B-Instruct
  fix_vit: true
  slide_window: false

data:
  train: time_r1.json
  prompt_type: v1
  shuffle: false  # the file's order is the curriculum
  epochs: 2

sampler:
  max_prompt_tokens: 8192
  max_new_tokens: 1024

rewards:
  - iou_v2
  - format
  - mqa_answer_reward  # for rows whose task_type is mqa, in place of iou_v2
  - {name: reward_timestep_pair, weight: 0}
  - {name: reward_think_length, weight: 0}
  - {name: reward_keyword_usage, weight: 0}
  - {name: reward_paragraph_structure, weight: 0}

objective:
  epsilon: 0.2
  epsilon_higher: 0

learner:
  max_steps: 100000  # the epochs end it sooner
  learning_rate: 1.0e-6
  save_each_epoch: true
