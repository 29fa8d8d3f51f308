"""Creating an MLflow database that has an outdated schema."""


def create_outdated_database(database_uri):
    """Create MLflow's tables at `database_uri` as they were 25 migrations ago, and return that schema version."""
    import sqlalchemy
    from alembic import command
    from alembic.script import ScriptDirectory
    from mlflow.store.db.utils import _get_alembic_config
    from mlflow.store.tracking.dbmodels.initial_models import Base

    alembic_config = _get_alembic_config(database_uri)
    schema_version = list(ScriptDirectory.from_config(alembic_config).walk_revisions())[25].revision
    Base.metadata.create_all(sqlalchemy.create_engine(database_uri, poolclass=sqlalchemy.NullPool))
    command.upgrade(alembic_config, schema_version)
    return schema_version
