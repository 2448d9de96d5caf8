"""The handlers. Each takes the service and a request, and gives an answer or raises a problem."""
