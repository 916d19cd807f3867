"""The rewarder, which turns completions into rewards.

`worker` leases sampled groups from the store and writes their scores back. `rescore` does the same
for a stopped run, `score_file` for a file and `server` over HTTP. Each hands a `Request` to a
`Scorer`, which asks every configured reward for its scores and returns their weighted sum. A reward
that fails gives no score, which is never confused with a score of 0.

`reward` has the interface of a reward, and `registry` lists the kinds that implement it: `rules`
are functions of text, `judges` ask a language model, `isolated` rewards run in child processes,
`unit_tests` runs code in a sandbox, and `episodes` reports what an environment paid. `context`
rebuilds what the policy was shown, for the rewards that need to see it.
"""
