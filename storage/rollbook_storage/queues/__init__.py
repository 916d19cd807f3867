"""The queues between the workers.

The unit of work is a group: the rollouts of one task. A group is a row, and its status says which
worker it waits for. Each worker has one class through which it takes groups and hands them on:

    sampling.SamplingQueue   draws tasks, leases their groups and stores the trajectories
    scoring.ScoringQueue     leases sampled groups and stores their rewards
    teaching.TeachingQueue   leases scored groups and stores a teacher's log-probs, if there is one
    training.TrainingQueue   stores advantages, forms batches and commits steps

They are built on `tasks` (what to sample next), `groups` (a group's trajectories), `leases` (who
may write a group), and `staleness` with `queue_counts` (how far sampling may run ahead). A step's
reward figures come from `step_metrics`.

Work also arrives in other ways: `posted_tasks` through the API, `evals` from the held-out set,
`offline` as finished trajectories, and `external` as episodes that users' own agents play.
`held_out` and `flat_tasks` take tasks out of training.
"""
