"""The tables have no models. Django sends post_migrate only to an application that has this module."""
