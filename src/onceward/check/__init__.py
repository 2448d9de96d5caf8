"""The black-box checker behind `onceward check`. It knows an API only by its answers and its effects."""
