"""A run as a whole, from its first start to the deletion of its files.

Every process joins a run through a session with a heartbeat (`workers`). One of them is the driver,
which starts, resumes and ends the run (`lifecycle`) and records the config of each start
(`configs`). When a worker is lost, `recovery` frees its work and rolls back to a checkpoint if it
has to. A stopped run can have its rewards replaced (`rescoring`) and its bulk deleted
(`retention`). A run may also begin at a step of another (`branches`, `data_position`).
"""
