"""The names under which each part of a task is looked for, in order of preference."""

from typing import Literal

from rollbook_core.tasks.rows import fold

IMAGES = "image_paths"
VIDEOS = "video_paths"
TIME_R1_FRAMES = "video_inputs.pt"  # in the folder that `video_cache` names
# A mixture's limits, which wait in these columns until the model is known.
LENGTH_LIMITS = ("max_input_seq_length", "max_input_remain_seq_length")

Role = Literal[
    "prompt",
    "answer",
    "completion",
    "id",
    "system_prompt",
    "images",
    "videos",
    "score_funcs",
    "duration",
    "task_type",
    "answer_schema",
]

ALIASES: dict[str, tuple[str, ...]] = {
    "prompt": (
        *("prompt", "q", "question", "query", "content", "instruction", "traj_question"),
        *("problem", "input"),
    ),
    "messages": ("messages", "conversations", "conversation"),
    "answer": (
        *("a", "final_answer", "final_sample_answer", "answer", "expected_answer"),
        *("ground_truth", "answers", "solution", "target", "reference"),
    ),
    "completion": ("completion", "response", "output"),
    "label": ("label",),
    "id": ("id", "task_id", "qid", "uid"),
    "system_prompt": ("system_prompt", "system"),
    "images": ("images", "image", IMAGES, "image_path", "img_path", "image_url"),
    "videos": ("videos", "video", VIDEOS, "video_path", "video_url"),
    "score_funcs": ("score_funcs", "scorer"),
} | {
    name: (name,)
    for name in (
        *("query_prompt", "answer_schema", "task_type", "duration", "reward_model"),
        *("timestamp", "timestamps", "sentence", "sentences", "video_start", "video_end"),
    )
}

SPELLINGS = {fold(name): name for names in ALIASES.values() for name in names}
KNOWN = frozenset(SPELLINGS)
