"""The trust-region step: Fisher products, search directions, the subproblem and the line search."""
