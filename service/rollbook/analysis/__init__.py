"""What `rollbook trace` and `rollbook compare` work out, for the command line and the API alike.

Read `trace.py` and `comparison.py` first: their dataclasses are the JSON that both give. `rise.py`
finds when a behaviour began to rise, `credit.py` which reward paid for it, and `paired.py` what
changed between two evaluations.
"""
