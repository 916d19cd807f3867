# GUI-Shift on drawn screens, for a CPU. A warm start first shows the small model the format.
extends: gui_shift

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  use_peft: true
  freeze_vision_modules: true
  min_pixels: null
  max_pixels: 262144

data:
  train: builtin:gui_shift
  eval: builtin:gui_shift
  val_split_ratio: 0
  max_eval_tasks: 8
  coordinate_frame: thousandths

sampler:
  max_new_tokens: 40

warm_start:
  train: builtin:gui_shift
  max_steps: 8
  groups_per_step: 2
  learning_rate: 1.0e-3

learner:
  max_steps: 4
  groups_per_step: 2
  learning_rate: 2.0e-4
  eval_on_start: false
