"""Users' own code, named in a config as `file.py:function` or `module:function`.

`loading` imports such a function. `scripts` sends it to the workers by value where it lives in a
running script or notebook, which cannot be imported. `sources` and `data_files` find the code and
the data that it depends on without running it, so that a stored run can tell when it was edited.
"""
