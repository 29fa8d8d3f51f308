"""The contents of `store.dir`: the source of truth, which MLflow mirrors."""
