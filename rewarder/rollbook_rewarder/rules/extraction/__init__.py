"""Answer extraction: from a reply in free text to the answer that it settles on.

A reply is read in three steps. `statements` drops the reasoning and finds the places where a final
answer is stated, such as a box or "Answer:". `passages` splits one such place into spans of
mathematics and the words between them. `quantities` picks the span that is the answer, and attaches
its unit. `numerals` and `units` say when two of those are equal, and `restatement` discards an
answer that only repeats the question.

The policy is trained against this code, so it gives no credit for a hedge: a reply that offers two
answers is read as both, and matches neither. Completions may be degenerate, so every pattern takes
linear time or is applied to a window of bounded length.
"""
