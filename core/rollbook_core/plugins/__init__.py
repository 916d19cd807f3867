"""Users' own code, named in a config as `file.py:function` or `module:function`.

`loading` imports such a function. `scripts` names the callables that no worker could import, such
as closures and a notebook's functions, and carries them by value with `pickling`. `sources` and
`data_files` find the code and the data that a function depends on without running it, so that a
stored run can tell when it was edited.
"""
