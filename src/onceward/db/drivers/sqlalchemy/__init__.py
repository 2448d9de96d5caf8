"""A SQLAlchemy engine as a driver. Start at `driver`; `sharing` puts many sessions on one connection."""
