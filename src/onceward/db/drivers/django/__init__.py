"""Django's connections as a driver. Start at `driver`; `guard` watches the application's statements."""
