"""What runs in the sandbox: a checker with the tests, and the model's code in another process.

Code can rewrite anything in its own process, so the tests, their expected values and the verdict
are never there. `checker` runs the tests. When one calls the solution, `peer` sends the call to the
other process, where `solution` has loaded the code, and `values` copies the result back as plain
data. All that a solution can do to a test is to return a value or to raise. `processes` forks
solutions from a process that was set aside before the tests were read, and `outputs` compares.
`assembly` makes one solution of a reply's blocks, and `columns` packs long lists for `values`.

These modules are sent as text, and must run in a server's Python 3.10. They run once for every
reply, so they do without `json`, `re` and `typing`, which take as long to import as all the rest.
"""
