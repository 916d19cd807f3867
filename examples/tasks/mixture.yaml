datasets:
  - json_path: questions.jsonl
    mapper: auto
    sampling_strategy: random:2
    prompt: "{} Reply with the answer alone."
    score_funcs: [exact_match]
  - json_path: chat.jsonl
    mapper: auto
    sampling_strategy: first:1
