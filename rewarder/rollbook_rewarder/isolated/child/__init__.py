"""The code that runs inside a reward process.

`main` answers the parent's messages. It loads a `Handler` from one of three modules: `function`
for a user's function, `math_equality` for `math`, and `reward_model`. The rest serve `function`:
`source` loads the user's file and digests it, `process_state` undoes what a call did to the
process, and `swift_stub` stands in for ms-swift.
"""
