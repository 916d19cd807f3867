"""The names under which each part of a task is looked for, in order of preference."""

import re
from typing import Literal

from rollbook_core.data.rows import fold

IMAGES = "image_paths"
VIDEOS = "video_paths"
TIME_R1_FRAMES = "video_inputs.pt"  # in the folder that `video_cache` names
# A mixture's limits, which wait in these columns until the model is known.
LENGTH_LIMITS = ("max_input_seq_length", "max_input_remain_seq_length")

Role = Literal[
    "prompt",
    "context",
    "choices",
    "history",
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
    "metadata",
]
SEVERAL_COLUMNS = ("prompt", "context", "choices", "images", "metadata")  # may be mapped to a list

_MORE_ANSWERS = (
    *("correct_answer", "gold_answer", "gt_answer", "reference_answer", "golden_answers"),
    *("best_answer", "correct_answers", "answers_spans", "final_decision"),
    *("golden_answer", "gold_answers", "right_answer", "ideal", "multiple_choice_answer"),
)

ALIASES: dict[str, tuple[str, ...]] = {
    "prompt": (
        *("prompt", "question", "query", "content", "instruction", "traj_question"),
        *("problem", "input", "q"),
    ),
    "messages": ("messages", "conversations", "conversation"),
    "answer": (
        *("final_answer", "final_sample_answer", "answer", "expected_answer", "ground_truth"),
        *("answers", *_MORE_ANSWERS, "solution", "target", "reference"),
    ),
    "terse_answer": ("a",),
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
# These columns are renamed to their usual spelling. All others keep the one that the file has.
SPELLINGS = {
    fold(name): name for names in ALIASES.values() for name in names if name not in _MORE_ANSWERS
}

ALIASES |= {
    "stem": ("question_stem", "stem", "ctx", "goal", "startphrase", "inputs"),  # given choices
    "context": (
        *("instructions", "few_shot_examples", "db_schema", "database_schema", "table_schema"),
        *("background", "scenario", "situation", "context", "contexts", "passage", "passages"),
        *("flores_passage", "paragraph", "paragraphs", "article", "story", "narrative"),
        *("dialogue", "document", "documents", "entity_pages", "search_results", "premise"),
        *("hypothesis", "preamble", "vignette", "abstract", "transcript", "excerpt", "review"),
        *("reading_passage", "passage_text", "context_text", "source_text"),
        *("pre_text", "table", "post_text", "sql_context", "body", "ctxs", "code_snippet"),
    ),
    "loose_context": (
        *("content", "text", "sentence", "input_text", "problem_statement", "question_stem"),
        *("claim", "sentence1", "sentence2", "text1", "text2", "text_a", "text_b"),
    ),
    "subject_matter": (
        *("case", "case_description", "report", "clinical_note", "email", "letter", "essay"),
        *("poem", "news", "post", "tweet", "contract", "recipe", "knowledge", "schema", "code"),
    ),
    "reward_model": ("reward_model", "reward_spec"),
    "answer_aliases": ("answer_aliases",),
    "loose_answer": (
        *("gold", "gt", "ans", "expected", "truth", "result", "sql", "gold_sql", "correct"),
    ),
    "choice_scores": ("multiple_choice_scores", "labels"),
    "starter_code": ("starter_code",),
    "hint": ("hint",),
    "choices": (
        *("choices", "options", "endings", "answer_choices", "answer_options", "candidates"),
        *("multiple_choice_targets", "mc1_targets", "target_scores"),
    ),
    "choice_key": (
        *("answer_key", "answer_idx", "answer_index", "answer_letter", "answer_label"),
        *("correct_option", "correct_choice", "correct_letter", "correct_index", "correct_idx"),
        *("correct_answer_num", "gold_index", "gold", "cop", "correct"),
    ),
    "history": ("history", "chat_history", "conversation_history"),
    "prefill": ("prefill", "assistant_prefill", "assistant_prefix", "response_prefix"),
    "continues": ("continue_final_message",),
    "tools": ("tools", "functions", "function", "available_tools", "tool_schemas"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "template_variables": ("enable_thinking", "reasoning_effort"),
    "sampling": (
        *("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"),
        *("min_tokens", "thinking_budget", "temperature", "top_p", "top_k", "min_p", "stop"),
        *("stop_sequences", "stop_strings", "stop_token_ids", "repetition_penalty"),
        *("presence_penalty", "frequency_penalty", "logit_bias", "num_generations"),
        *("sampling_params", "sampling_args", "generation_config", "generation_kwargs"),
        *("response_format", "tool_choice", "chat_template", "extra_body"),
        *("sampling_kwargs", "generation_args", "generation_params", "gen_kwargs"),
    ),
    "weights": ("weight", "sample_weight", "loss_weight", "loss_scale"),
    "masks": ("loss_mask", "completion_mask", "assistant_masks", "train_on_inputs"),
    "step_labels": ("labels",),
    "request": ("responses_create_params",),
    "preference": (
        *("rejected", "rejected_response", "rejected_messages", "response_rejected"),
        *("chosen", "chosen_response", "response_chosen", "preferred_output"),
    ),
    "verdict": ("kto_tag", "loss"),
    "audio": ("audio", "audios", "audio_path", "audio_paths", "audio_url", "audio_file", "wav"),
}

# Families of names, folded. They rank after those above.
_ANSWER = "(?:answer|ans|solution|output|result|response|label|value)s?"
_PASSAGE = "(?:context|passage|paragraph|document|article|story)s?"
PATTERNS = {
    role: re.compile(pattern)
    for role, pattern in {
        "messages": "(?:context|input|prompt|chat)messages",
        "answer": (
            f"(?:expected|correct|true|gold|golden|gt|groundtruth|ref|reference|target){_ANSWER}"
            "|(?:possible|accepted|acceptable|valid)answers|(?:short|numeric|ideal)answers?"
            "|answer(?:text|number|value)|finalans"
        ),
        "system_prompt": "(?:system|sys|developer)(?:prompt|message|msg|instructions?)",
        "context": (
            "(?:retrieved|question|input|source|reading|background|additional|full)?"
            rf"{_PASSAGE}(?:text|content)?\d*|retrieved(?:docs|chunks)|(?:reference|background)text"
        ),
        "choices": (
            "(?:answer|possible|question|mc|mcq|multiple|multiplechoice)?(?:choice|option)s?"
            "(?:list|texts?)?|opts|alternatives|candidateanswers"
        ),
        "choice_key": (
            "(?:correct|right|gold)(?:answer|choice|option)?(?:idx|index|id|key|letter|num|number)"
            "|label(?:idx|index)|rightoption"
        ),
        "history": (
            "(?:dialog|dialogue|message)history"
            "|(?:history|previous|prior|past|earlier)(?:turns|messages|conversation)"
        ),
    }.items()
}

# What a table's header is known by.
ANSWER_NAMES = frozenset(map(fold, ALIASES["answer"]))
PROMPT_NAMES = frozenset(map(fold, (*ALIASES["prompt"], *ALIASES["messages"])))
KNOWN = frozenset(SPELLINGS)
