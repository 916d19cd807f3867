"""Reading runs for people. Nothing here writes, so all of it is safe on a live run.

The command line uses `reports` for a run's figures, `curves` to compare evaluations, `user_sql`
for `rollbook sql` and `audit` for `rollbook verify`. The API and the viewer read a page at a time
(`pages`): `history` lists runs and steps, `search` finds trajectories, and `details` shows one
group. `monitoring` has the numbers for `/metrics`. `trace` counts a `behaviour`, whose SQL
`conditions` confines, and `comparison` reads what is set side by side. Rows are dicts with the
columns of the public views, unless a function says otherwise.
"""
