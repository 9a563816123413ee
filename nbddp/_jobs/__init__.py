"""The pipeline that every kind of job goes through: a spec is prepared, executed, and its result collected."""
