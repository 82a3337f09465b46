"""The checks of the fast paths. `kernels._examination` runs them, in a process of their own."""
